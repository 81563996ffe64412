using Microsoft.AspNetCore.Mvc.Filters;
using Microsoft.Extensions.DependencyInjection;
using Onceward.AspNetCore;

namespace Onceward;

/// <summary>
/// Guards a controller or an action, with the settings of <see cref="IdempotencyOptions"/>. An action's attribute
/// replaces its controller's.
/// </summary>
[AttributeUsage(AttributeTargets.Class | AttributeTargets.Method)]
public sealed class IdempotentAttribute : Attribute, IIdempotencyMetadata, IResourceFilter
{
    private readonly IdempotencyOptions _options = new();
    private readonly Type? _recover;

    public string Operation { get => _options.Operation; init => _options.Operation = value; }

    public string[] Methods { get => [.. _options.Methods]; init => _options.Methods = value; }

    public string KeyHeader { get => _options.KeyHeader; init => _options.KeyHeader = value; }

    public bool RequireKey { get => _options.RequireKey; init => _options.RequireKey = value; }

    public bool KeyOnly { get => _options.KeyOnly; init => _options.KeyOnly = value; }

    public bool SharedByAllCallers { get => _options.SharedByAllCallers; init => _options.SharedByAllCallers = value; }

    public bool Rerun { get => _options.Rerun; init => _options.Rerun = value; }

    public int MaxRequestBytes { get => _options.MaxRequestBytes; init => _options.MaxRequestBytes = value; }

    public double WaitSeconds { get => _options.Wait.TotalSeconds; init => _options.Wait = TimeSpan.FromSeconds(value); }

    public double LeaseSeconds { get => _options.Lease?.TotalSeconds ?? 0; init => _options.Lease = TimeSpan.FromSeconds(value); }

    public double RetentionSeconds
    {
        get => _options.Retention?.TotalSeconds ?? 0;
        init => _options.Retention = TimeSpan.FromSeconds(value);
    }

    /// <summary>An <see cref="IIdempotencyRecovery"/>, made from the request's services.</summary>
    public Type? Recover
    {
        get => _recover;
        init
        {
            _recover = typeof(IIdempotencyRecovery).IsAssignableFrom(value)
                ? value
                : throw new ArgumentException($"Recover must implement {nameof(IIdempotencyRecovery)}.", nameof(value));
            _options.Recover = (context, attempt) =>
                ((IIdempotencyRecovery)ActivatorUtilities.GetServiceOrCreateInstance(context.RequestServices, value!))
                .RecoverAsync(context, attempt);
        }
    }

    IdempotencyOptions IIdempotencyMetadata.Options => _options;

    void IResourceFilter.OnResourceExecuting(ResourceExecutingContext context) => IdempotencyMiddleware.RequirePassed(context.HttpContext);

    void IResourceFilter.OnResourceExecuted(ResourceExecutedContext context)
    {
    }
}
