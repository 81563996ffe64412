using System.Text;
using Onceward;
using Onceward.TestApp;

var builder = WebApplication.CreateSlimBuilder();
builder.Logging.SetMinimumLevel(LogLevel.Warning).AddConsole(console => console.LogToStandardErrorThreshold = LogLevel.Trace);
builder.WebHost.UseUrls("http://127.0.0.1:0").ConfigureKestrel(kestrel =>
{
    kestrel.RequestHeaderEncodingSelector = _ => Encoding.Latin1;
    kestrel.ResponseHeaderEncodingSelector = _ => Encoding.Latin1;
});
builder.Services.AddOnceward(options => options.RetryTime = TimeSpan.FromSeconds(3));
builder.Services.AddControllers();

var app = builder.Build();
app.UseOnceward(context => context.Request.Headers["X-Tenant"]);
if (args is ["controllers"])
{
    app.MapControllers();
}
else
{
    var helper = new HelperPart(app.Services.GetRequiredService<IIdempotencyService>());
    app.MapPost("/run", helper.RunAsync);
    app.MapPost("/run-many", helper.RunManyAsync);
    app.MapPost("/bench", helper.BenchAsync);

    app.Map("/http/plain/{**rest}", Suite.HandleAsync).WithIdempotency();
    app.Map("/http/required", Suite.HandleAsync).WithIdempotency(route => route.RequireKey = true);
    app.Map("/http/bench", () => Suite.BenchBody).WithIdempotency();
    app.Map("/http/wait", Suite.HandleAsync).WithIdempotency(route => route.Wait = TimeSpan.FromSeconds(20));
    app.Map("/http/short", Suite.HandleAsync).WithIdempotency(route => route.Lease = TimeSpan.FromSeconds(1.5));
    app.Map("/http/rerun", Suite.HandleAsync).WithIdempotency(route => route.Rerun = true);
    app.Map("/http/recover", Suite.HandleAsync).WithIdempotency(route => route.Recover = new Suite().RecoverAsync);
    app.Map("/http/webhook", Suite.HandleAsync).WithIdempotency(route =>
        (route.Operation, route.KeyHeader, route.KeyOnly, route.SharedByAllCallers) = ("webhook", "Webhook-Id", true, true));
}

app.Lifetime.ApplicationStarted.Register(() => Console.WriteLine(app.Urls.First()));
await app.RunAsync();
