using System.Text.Json;
using Onceward.Rpc;

namespace Onceward;

/// <summary>How the helper's results and refusals are stored. Every language's client reads this format.</summary>
internal static class StoredResults
{
    private static readonly JsonSerializerOptions Json = OncewardOptions.NewJsonOptions();
    private static readonly StoredResponse Omitted = new() { BodyOmitted = true };

    /// <summary>Also replaces the value with what a replay will read, where one can.</summary>
    public static StoredResponse Write<T>(ref T value, IResultCodec codec)
    {
        var response = Omitted;
        try
        {
            response = Holding(codec.Encode(value));
            if (!response.BodyOmitted)
            {
                value = codec.Decode<T>(response.Body.Span);
            }
        }
        catch (Exception)
        {
            // The work is done: the key completes, and this caller keeps its value, whatever the codec says.
        }

        return response;
    }

    public static StoredResponse Write(PermanentException refusal)
    {
        var stored = new Refusal(refusal.Message, refusal.Details);
        return refusal.DetailsOmitted ? Omitted : Write(ref stored, new JsonCodec(Json));
    }

    public static T Read<T>(Replay replay, IResultCodec codec)
    {
        if (replay.State == KeyState.Failed)
        {
            throw ReadRefusal(replay);
        }

        if (replay.Response.BodyOmitted)
        {
            throw new ResultOmittedException();
        }

        try
        {
            return codec.Decode<T>(replay.Response.Body.Span);
        }
        catch (Exception error)
        {
            throw new ResultUnreadableException(typeof(T), error);
        }
    }

    private static PermanentException ReadRefusal(Replay replay)
    {
        try
        {
            if (JsonSerializer.Deserialize<Refusal>(replay.Response.Body.Span, Json) is { Message: { } message } stored)
            {
                return new(message, stored.Details);
            }
        }
        catch (JsonException)
        {
            // An operator or a raw call may have stored any body, or none.
        }

        return new(replay.Reason);
    }

    private static StoredResponse Holding(byte[] body) =>
        body.Length > Limits.ResponseBytes ? Omitted : new() { Body = body };

    private sealed record Refusal(string? Message, JsonElement? Details);
}
