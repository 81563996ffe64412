using Microsoft.AspNetCore.Http;

namespace Onceward;

/// <summary>How one endpoint is guarded.</summary>
public sealed class IdempotencyOptions : IIdempotencyMetadata
{
    public string Operation { get; set; } = "http";

    /// <summary>Requests with other methods pass through.</summary>
    public IReadOnlyList<string> Methods { get; set; } = [HttpMethods.Post, HttpMethods.Patch];

    public string KeyHeader { get; set; } = "Idempotency-Key";

    /// <summary>Answers 400 to a request without a key, which otherwise passes through.</summary>
    public bool RequireKey { get; set; }

    /// <summary>Doesn't compare requests, as suits webhooks whose bodies change between deliveries.</summary>
    public bool KeyOnly { get; set; }

    /// <summary>Uses no tenant: any caller who sends a key gets that key's response.</summary>
    public bool SharedByAllCallers { get; set; }

    /// <summary>The handler is safe to repeat, so a key in doubt runs it again.</summary>
    public bool Rerun { get; set; }

    /// <inheritdoc cref="IIdempotencyRecovery.RecoverAsync"/>
    public Func<HttpContext, IAttempt, Task<IResult?>>? Recover { get; set; }

    /// <summary>How long a repeat waits for the first request before it gets 409.</summary>
    public TimeSpan Wait { get; set; }

    /// <inheritdoc cref="IdempotentRequest.Lease"/>
    public TimeSpan? Lease { get; set; }

    /// <inheritdoc cref="IdempotentRequest.Retention"/>
    public TimeSpan? Retention { get; set; }

    /// <summary>The body of a request with a key is held in memory. A larger one gets 413.</summary>
    public int MaxRequestBytes { get; set; } = 10 << 20;

    IdempotencyOptions IIdempotencyMetadata.Options => this;
}

/// <summary>An endpoint's <c>recover</c> as a class, for <see cref="IdempotentAttribute.Recover"/>.</summary>
public interface IIdempotencyRecovery
{
    /// <summary>
    /// Looks for the effect of a request in doubt, and returns its response. Null runs the handler, which is safe
    /// only if the effect is itself guarded, as by a unique constraint.
    /// </summary>
    Task<IResult?> RecoverAsync(HttpContext context, IAttempt attempt);
}

internal interface IIdempotencyMetadata
{
    IdempotencyOptions Options { get; }
}
