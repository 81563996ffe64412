package onceward;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.MINUTES;
import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.grpc.Channel;
import io.grpc.ConnectivityState;
import io.grpc.ManagedChannel;
import io.grpc.Status;
import io.opentelemetry.context.Context;
import java.time.Duration;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.RejectedExecutionException;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import onceward.v1.BatchCall;
import onceward.v1.BatchResult;
import onceward.v1.FailureKind;

/** Resends calls that fail in transit, and keeps count of what closing must wait for. */
@SuppressWarnings("FutureReturnValueIgnored")
final class Transport {
  static final System.Logger LOG = System.getLogger("onceward");
  static final long FIRST_BACKOFF_NANOS = MILLISECONDS.toNanos(50);
  private static final long MAX_BACKOFF_NANOS = SECONDS.toNanos(1);
  private static final long BACKGROUND_NANOS = MINUTES.toNanos(5);
  private static final long CLOSE_NANOS = SECONDS.toNanos(10);
  private static final int MAX_BACKGROUND_WRITES = 10_000;

  private final ManagedChannel channel;
  private final long retryNanos;
  private final ScheduledThreadPoolExecutor timer;
  private final Batcher batcher;
  private final AtomicInteger openCalls = new AtomicInteger();
  private final AtomicInteger backgroundWrites = new AtomicInteger();
  private final AtomicLong lastReconnectNanos = new AtomicLong(System.nanoTime());
  private volatile boolean closing;

  Transport(ManagedChannel channel, Duration retryTime) {
    this.channel = channel;
    retryNanos = Durations.nanos(retryTime);
    timer =
        new ScheduledThreadPoolExecutor(
            1,
            task -> {
              Thread thread = new Thread(task, "onceward");
              thread.setDaemon(true);
              return thread;
            });
    timer.setRemoveOnCancelPolicy(true);
    batcher = new Batcher(channel, timer);
  }

  static boolean failedInTransit(BatchResult result) {
    return switch (Status.fromCodeValue(result.getError().getCode()).getCode()) {
      case UNAVAILABLE, DEADLINE_EXCEEDED, CANCELLED, UNKNOWN, INTERNAL, ABORTED -> true;
      default -> false;
    };
  }

  Channel channel() {
    return channel;
  }

  /** Holds {@link #close} back until the matching {@link #leave}. */
  void enter() {
    openCalls.incrementAndGet();
    if (closing) {
      leave();
      throw new OncewardException.Unavailable("the client is closed");
    }
  }

  void leave() {
    openCalls.decrementAndGet();
  }

  Future<?> repeat(Runnable task, long firstNanos, long periodNanos) {
    return timer.scheduleWithFixedDelay(task, firstNanos, periodNanos, NANOSECONDS);
  }

  /** Sends a call, and resends it for the client's retry time. */
  CompletableFuture<BatchResult> send(BatchCall call, Context trace) {
    return send(call, trace, retryNanos);
  }

  CompletableFuture<BatchResult> send(BatchCall call, Context trace, long resendNanos) {
    var delivery = new Delivery(call, trace, resendNanos);
    delivery.run();
    return delivery.answer;
  }

  /** Goes on resending a Complete or Fail that nobody waits for. */
  void sendInBackground(BatchCall call, Context trace) {
    // An outage makes a release for every refused call, and those must not crowd out results.
    boolean release = call.getFail().getKind() == FailureKind.FAILURE_KIND_RETRYABLE;
    if (backgroundWrites.incrementAndGet() > MAX_BACKGROUND_WRITES / (release ? 2 : 1)) {
      backgroundWrites.decrementAndGet();
      warnUnrecorded(call, "too many writes are pending");
      return;
    }
    send(call, trace, BACKGROUND_NANOS)
        .thenAccept(
            result -> {
              // A release is refused whenever its Begin never arrived.
              if (result.hasError() && (!release || failedInTransit(result))) {
                warnUnrecorded(call, result.getError().getMessage());
              }
              backgroundWrites.decrementAndGet();
            });
  }

  static void warnUnrecorded(BatchCall call, String why) {
    var id = call.hasComplete() ? call.getComplete().getId() : call.getFail().getId();
    LOG.log(
        WARNING,
        "The end of an attempt at {0} was not recorded, so its key may be in doubt: {1}",
        id.getOperation(),
        why);
  }

  void close() {
    closing = true;
    long start = System.nanoTime();
    // Set aside, since a thread that is being shut down is often interrupted already.
    boolean interrupted = Thread.interrupted();
    try {
      while ((openCalls.get() > 0 || backgroundWrites.get() > 0)
          && System.nanoTime() - start < CLOSE_NANOS
          && !channel.isShutdown()) {
        Thread.sleep(10);
      }
    } catch (InterruptedException e) {
      interrupted = true;
    }
    // Resends that are already scheduled still run, and fail, so no caller waits for ever.
    timer.shutdown();
    channel.shutdownNow();
    if (interrupted) {
      Thread.currentThread().interrupt();
    }
  }

  /** Left alone, gRPC waits up to two minutes before it tries a server that has come back. */
  private void reconnect() {
    long last = lastReconnectNanos.get();
    long now = System.nanoTime();
    if (now - last > MAX_BACKOFF_NANOS / 2
        && channel.getState(false) == ConnectivityState.TRANSIENT_FAILURE
        && lastReconnectNanos.compareAndSet(last, now)) {
      channel.resetConnectBackoff();
    }
  }

  /** One call and its resends, of which only one is ever under way. */
  private final class Delivery implements Runnable {
    final CompletableFuture<BatchResult> answer = new CompletableFuture<>();
    private final BatchCall call;
    private final Context trace;
    private final long resendNanos;
    private final long startNanos = System.nanoTime();
    private long backoffNanos = FIRST_BACKOFF_NANOS;

    Delivery(BatchCall call, Context trace, long resendNanos) {
      this.call = call;
      this.trace = trace;
      this.resendNanos = resendNanos;
    }

    @Override
    public void run() {
      batcher.send(call, trace).thenAccept(this::answerOrResend);
    }

    private void answerOrResend(BatchResult result) {
      if (!failedInTransit(result)) {
        answer.complete(result);
        return;
      }
      reconnect();
      long pause = ThreadLocalRandom.current().nextLong(backoffNanos / 2, backoffNanos);
      backoffNanos = Math.min(backoffNanos * 2, MAX_BACKOFF_NANOS);
      if (System.nanoTime() - startNanos + pause > resendNanos) {
        answer.complete(result);
        return;
      }
      try {
        timer.schedule(this, pause, NANOSECONDS);
      } catch (RejectedExecutionException closed) {
        answer.complete(result);
      }
    }
  }
}
