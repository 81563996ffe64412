using System.Buffers;
using Microsoft.AspNetCore.Http;
using Microsoft.AspNetCore.Http.Features;

namespace Onceward.AspNetCore;

internal static class RequestBody
{
    /// <summary>Reads the whole body, or returns null if it is over the limit.</summary>
    public static async Task<ArraySegment<byte>?> ReadAsync(HttpRequest request, int limit)
    {
        if (request.ContentLength > limit)
        {
            return null;
        }

        if (request.Body.CanSeek)
        {
            request.Body.Position = 0;
        }

        // Memory grows with what arrives, not with what the caller announces.
        var body = new MemoryStream();
        var chunk = ArrayPool<byte>.Shared.Rent(16 << 10);
        try
        {
            while (await request.Body.ReadAsync(chunk, request.HttpContext.RequestAborted) is > 0 and var count)
            {
                if (body.Length + count > limit)
                {
                    return null;
                }

                body.Write(chunk, 0, count);
            }
        }
        finally
        {
            ArrayPool<byte>.Shared.Return(chunk);
        }

        // Every such request would have the same fingerprint, and get the first one's response.
        var form = request.HttpContext.Features.Get<IFormFeature>()?.Form;
        if (body.Length == 0 && (request.ContentLength > 0 || form is { Count: > 0 } or { Files.Count: > 0 }))
        {
            throw new InvalidOperationException(
                "Earlier middleware has consumed the request's body. Call Request.EnableBuffering() before that middleware.");
        }

        return new ArraySegment<byte>(body.GetBuffer(), 0, (int)body.Length);
    }
}
