using System.Text.Json.Nodes;

namespace Onceward.TestApp;

/// <summary>Asks the suite what to do, and does it for HTTP requests.</summary>
internal sealed class Suite : IIdempotencyRecovery
{
    public static readonly string BenchBody = new('x', 256);

    private static readonly HttpClient Http = new(new SocketsHttpHandler { UseProxy = false });

    public static async Task<JsonNode> AskAsync(string path, HttpContent content, CancellationToken cancellationToken = default)
    {
        using var response = await Http.PostAsync(Environment.GetEnvironmentVariable("SUITE_URL") + path, content, cancellationToken);
        return (await response.EnsureSuccessStatusCode().Content.ReadFromJsonAsync<JsonNode>(cancellationToken))!;
    }

    public static async Task HandleAsync(HttpContext context)
    {
        using var body = new MemoryStream();
        await context.Request.Body.CopyToAsync(body);
        await new Scripted(await AskAsync("/handle", context, body.ToArray())).ExecuteAsync(context);
    }

    public async Task<IResult?> RecoverAsync(HttpContext context, IAttempt attempt)
    {
        var answer = await AskAsync("/recover", context, []);
        return (string?)answer["do"] == "nothing" ? null : new Scripted(answer);
    }

    // Passes RequestAborted on, as handlers do, so that the suite would notice a disconnect cancelling it.
    private static Task<JsonNode> AskAsync(string path, HttpContext context, byte[] body)
    {
        var content = new ByteArrayContent(body);
        content.Headers.Add("X-Case", context.Request.Headers["X-Case"].ToString());
        content.Headers.Add("X-Accept-Encoding", context.Request.Headers.AcceptEncoding.ToString());
        return AskAsync(path, content, context.RequestAborted);
    }

    private sealed class Scripted(JsonNode answer) : IResult
    {
        public async Task ExecuteAsync(HttpContext context)
        {
            if ((string?)answer["do"] != "respond")
            {
                throw new InvalidOperationException("The suite asked for this.");
            }

            context.Response.StatusCode = (int)answer["status"]!;
            foreach (var header in answer["headers"]!.AsArray())
            {
                context.Response.Headers.Append((string)header![0]!, (string)header[1]!);
            }

            foreach (var chunk in answer["chunks"]!.AsArray())
            {
                await context.Response.BodyWriter.WriteAsync(Convert.FromBase64String((string)chunk!), context.RequestAborted);
            }

            if ((bool?)answer["then_throw"] == true)
            {
                throw new InvalidOperationException("The suite asked for this.");
            }
        }
    }
}
