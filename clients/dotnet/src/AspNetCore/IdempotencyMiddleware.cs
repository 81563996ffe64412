using System.Text;
using Microsoft.AspNetCore.Http;
using Microsoft.Extensions.Logging;
using Onceward.Attempts;
using Onceward.Rpc;

namespace Onceward.AspNetCore;

/// <summary>Follows the Idempotency-Key header. Without <c>tenantOf</c>, all callers share their keys.</summary>
internal sealed partial class IdempotencyMiddleware(RequestDelegate next, Acquirer acquirer, Func<HttpContext, string?>? tenantOf, ILogger logger)
{
    /// <summary>Stops an endpoint that opted in from running unguarded.</summary>
    public static void RequirePassed(HttpContext context)
    {
        if (context.Features.Get<IdempotencyOptions>() is null)
        {
            throw new InvalidOperationException(
                $"{context.GetEndpoint()} is marked idempotent, but nothing guards it. Call app.UseOnceward() after app.UseRouting().");
        }
    }

    public Task InvokeAsync(HttpContext context)
    {
        if (context.GetEndpoint()?.Metadata.GetMetadata<IIdempotencyMetadata>()?.Options is not { } options)
        {
            return next(context);
        }

        context.Features.Set(options);
        if (!options.Methods.Contains(context.Request.Method, StringComparer.OrdinalIgnoreCase))
        {
            return next(context);
        }

        if (!context.Request.Headers.TryGetValue(options.KeyHeader, out var lines))
        {
            return options.RequireKey ? Problems.KeyMissing(options.KeyHeader).WriteAsync(context) : next(context);
        }

        if (KeyHeader.Parse(lines) is not { } key)
        {
            return Problems.KeyInvalid(options.KeyHeader).WriteAsync(context);
        }

        if (tenantOf is null || options.SharedByAllCallers)
        {
            return GuardAsync(context, options, key, "");
        }

        return tenantOf(context) is { Length: > 0 } tenant && Encoding.UTF8.GetByteCount(tenant) <= Limits.IdentityBytes && !tenant.Any(char.IsControl)
            ? GuardAsync(context, options, key, tenant)
            : Problems.TenantInvalid.WriteAsync(context);
    }

    private async Task GuardAsync(HttpContext context, IdempotencyOptions options, string key, string tenant)
    {
        if (await RequestBody.ReadAsync(context.Request, options.MaxRequestBytes) is not { } body)
        {
            await Problems.RequestTooLarge(options.MaxRequestBytes).WriteAsync(context);
            return;
        }

        var (fingerprint, jsonPayload) = options.KeyOnly ? default : RequestFingerprint.Of(context.Request, body);
        var request = new IdempotentRequest(options.Operation, key)
        {
            Tenant = tenant,
            Fingerprint = fingerprint,
            Lease = options.Lease,
            Retention = options.Retention,
            Wait = options.Wait,
            Rerun = options.Rerun,
        };

        (Attempt? Attempt, Replay? Replay) begun;
        try
        {
            begun = await acquirer.BeginAsync(request, jsonPayload, options.Recover is not null, context.RequestAborted);
        }
        catch (OncewardException error)
        {
            if (error is UnavailableException or RejectedException)
            {
                LogBeginFailed(logger, error);
            }

            await Problems.For(error).WriteAsync(context);
            return;
        }

        if (begun.Replay is not null)
        {
            await StoredHttp.ReplayAsync(context, begun.Replay);
            return;
        }

        HeldExchange? held = null;
        try
        {
            using var attempt = begun.Attempt!;
            held = new HeldExchange(context, attempt, body);
            await RecordAsync(attempt, held, await RunAsync(context, options, attempt, held), options.Rerun);
        }
        catch (LeaseLostException) when (!context.Response.HasStarted)
        {
            held!.Discard();
            await Problems.InProgress(TimeSpan.Zero).WriteAsync(context);
            return;
        }

        await held.SendAsync();
    }

    /// <summary>Returns what to store of the response that <c>recover</c> or the handler gave.</summary>
    private async Task<StoredResponse> RunAsync(HttpContext context, IdempotencyOptions options, Attempt attempt, HeldExchange held)
    {
        try
        {
            return await held.CaptureAsync(async () =>
            {
                if (attempt.MustRecover && await options.Recover!(context, attempt) is { } found)
                {
                    await found.ExecuteAsync(context);
                    return;
                }

                attempt.StartWork();
                held.RewindRequest();
                await next(context);
            });
        }
        catch (Exception error)
        {
            await attempt.AbandonAsync(error, retryable: false);
            throw;
        }
    }

    private static Task RecordAsync(Attempt attempt, HeldExchange held, StoredResponse response, bool rerun)
    {
        var status = response.StatusCode;
        var (final, retryable) = held.Outcome?.Trim().ToLowerInvariant() switch
        {
            "final" => (true, false),
            "retryable" => (false, true),
            not null => (false, false),
            _ when status is 401 or 403 or 408 or 409 or 423 or 425 or 429 => (false, true),
            _ when status is >= 200 and < 500 => (true, false),
            _ => (false, rerun),
        };
        return !final ? attempt.AbandonAsync($"HTTP {status}", retryable)
            : status < 400 ? attempt.CompleteAsync(response)
            : attempt.RefuseAsync(response, $"HTTP {status}");
    }

    [LoggerMessage(Level = LogLevel.Error, Message = "A request got 503, because its key could not be begun.")]
    private static partial void LogBeginFailed(ILogger logger, Exception error);
}
