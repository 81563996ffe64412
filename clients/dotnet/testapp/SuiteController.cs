using Microsoft.AspNetCore.Mvc;

namespace Onceward.TestApp;

[Route("http")]
[Idempotent]
public sealed class SuiteController : ControllerBase
{
    [Route("plain/{**rest}")]
    public Task Plain() => Suite.HandleAsync(HttpContext);

    [Route("required")]
    [Idempotent(RequireKey = true)]
    public Task Required() => Plain();

    [Route("bench")]
    public IActionResult Bench() => Content(Suite.BenchBody, "text/plain");

    [Route("wait")]
    [Idempotent(WaitSeconds = 20)]
    public Task Wait() => Plain();

    [Route("short")]
    [Idempotent(LeaseSeconds = 1.5)]
    public Task ShortLease() => Plain();

    [Route("rerun")]
    [Idempotent(Rerun = true)]
    public Task Rerun() => Plain();

    [Route("recover")]
    [Idempotent(Recover = typeof(Suite))]
    public Task Recover() => Plain();

    [Route("webhook")]
    [Idempotent(Operation = "webhook", KeyHeader = "Webhook-Id", KeyOnly = true, SharedByAllCallers = true)]
    public Task Webhook() => Plain();
}
