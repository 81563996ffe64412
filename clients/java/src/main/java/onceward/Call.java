package onceward;

import static java.lang.System.Logger.Level.WARNING;

import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import java.lang.reflect.Type;
import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.Optional;
import onceward.v1.BeginRequest;
import onceward.v1.KeyId;
import onceward.v1.KeyState;
import onceward.v1.Replay;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.NullUnmarked;
import org.jspecify.annotations.Nullable;

/** One guarded call: set its options, then {@link #run} it. It is not thread-safe. */
public final class Call<T> {
  private final Onceward client;
  private final Type resultType;
  private final BeginRequest.Builder request = BeginRequest.newBuilder();
  private final List<Class<? extends Throwable>> retryable = new ArrayList<>();
  private Duration wait = Duration.ofSeconds(10);
  private boolean rerun;

  Call(Onceward client, KeyId id, Type resultType) {
    this.client = client;
    this.resultType = resultType;
    request.setId(id).putLabels("host", client.host);
  }

  /** Names the end user or business, so that two of them can pick the same key. */
  public Call<T> tenant(String tenant) {
    request.getIdBuilder().setTenant(Text.wellFormed("tenant", tenant));
    return this;
  }

  /** Sets the request, which is written as JSON now. Another one under this key is a conflict. */
  public Call<T> payload(@Nullable Object payload) {
    request.setJsonPayloadBytes(client.json.payload(payload));
    return this;
  }

  /** Sets a request that is JSON text already. */
  public Call<T> jsonPayload(String json) {
    request.setJsonPayload(Text.wellFormed("json", json));
    return this;
  }

  /** Sets up to 255 bytes that stand for the request. */
  public Call<T> fingerprint(String fingerprint) {
    request.setFingerprint(Text.wellFormed("fingerprint", fingerprint));
    return this;
  }

  /** Sets how long this process may stay silent before the key is in doubt. */
  public Call<T> lease(Duration lease) {
    request.setLease(Durations.proto(lease));
    return this;
  }

  /** Sets how long the result is replayed. */
  public Call<T> retention(Duration retention) {
    request.setRetention(Durations.proto(retention));
    return this;
  }

  /** Sets how long to wait while another caller holds the key. */
  public Call<T> waitUpTo(Duration wait) {
    if (wait.isNegative()) {
      throw new IllegalArgumentException("wait must not be negative");
    }
    this.wait = wait;
    return this;
  }

  /** Adds a hint for whoever must settle the key, such as an order id. */
  public Call<T> label(String name, String value) {
    request.putLabels(name, value);
    return this;
  }

  /** Declares that the work has had no effect when it throws this type. May be repeated. */
  public Call<T> retryOn(Class<? extends Throwable> type) {
    retryable.add(Objects.requireNonNull(type, "type"));
    return this;
  }

  /** Declares that the work is safe to repeat, so that a key in doubt simply runs it again. */
  public Call<T> rerun() {
    rerun = true;
    return this;
  }

  /**
   * Runs the work and stores its result, or replays the result of an earlier call.
   *
   * @throws OncewardException if there is neither, or the work failed for good
   * @throws java.util.concurrent.CancellationException if interrupted before the work began
   */
  @NullUnmarked
  public <E extends Exception> Result<T> run(Work<? extends T, E> work) throws E {
    return execute(work, null);
  }

  /**
   * Like {@link #run(Work)}, but a key in doubt is taken over and {@code recover} looks for the
   * effect. If it finds nothing, the work runs.
   */
  @NullUnmarked
  public <E extends Exception> Result<T> run(
      Work<? extends T, ? extends E> work, Work<Optional<T>, ? extends E> recover) throws E {
    return this.<E>execute(work, Objects.requireNonNull(recover, "recover"));
  }

  Claim begin(boolean canRecover) {
    BeginRequest.Builder begin =
        request.clone().setAttemptId(Onceward.newKey()).setTakeOver(canRecover || rerun);
    SpanContext span = Span.current().getSpanContext();
    if (span.isValid() && !begin.containsLabels("trace_id")) {
      begin.putLabels("trace_id", span.getTraceId());
    }
    return Claim.make(client.transport, begin.build(), wait);
  }

  private <E extends Exception> Result<T> execute(
      Work<? extends T, ? extends E> work, @Nullable Work<Optional<T>, ? extends E> recover)
      throws E {
    Objects.requireNonNull(work, "work");
    Claim claim = begin(recover != null);
    Attempt attempt = claim.attempt();
    if (attempt == null) {
      return replay(claim.replay());
    }
    T value;
    boolean working = false;
    long startedNanos = System.nanoTime();
    try {
      Optional<T> found = Optional.empty();
      if (attempt.recovering() && recover != null) {
        found = perform(attempt, recover);
      }
      working = found.isEmpty();
      value = working ? perform(attempt, work) : found.get();
    } catch (Throwable error) {
      // One from a call inside the work speaks for that call's key alone.
      boolean ownRetryable = error instanceof RetryableException e && !e.passOut(startedNanos);
      fail(attempt, error, working && (rerun || ownRetryable || isListed(error)));
      throw error;
    }
    StoredResponse response = Stored.encode(client.codec, value, resultType);
    boolean recorded = attempt.complete(response);
    return new Result<>(asReplayed(value, response), false, recorded);
  }

  private static <V, E extends Exception> V perform(Attempt attempt, Work<V, E> work) throws E {
    attempt.startWork();
    try {
      return work.run(attempt);
    } finally {
      attempt.stopWork();
    }
  }

  private void fail(Attempt attempt, Throwable error, boolean harmless) {
    // The message may hold personal data.
    String reason = error.getClass().getName();
    try {
      if (error instanceof PermanentException permanent) {
        attempt.failForGood(String.valueOf(error.getMessage()), client.json.store(permanent));
      } else if (harmless) {
        attempt.release(reason, rerun || attempt.recovering());
      } else {
        attempt.leaveInDoubt(reason);
      }
    } catch (OncewardException.LeaseLost lost) {
      throw (OncewardException) lost.initCause(error);
    }
  }

  private boolean isListed(Throwable error) {
    return retryable.stream().anyMatch(type -> type.isInstance(error));
  }

  /** Reads the value back, so that the first caller sees what every later one will. */
  private @Nullable T asReplayed(@Nullable T value, StoredResponse response) {
    if (response.getBodyOmitted()) {
      return value;
    }
    try {
      return decode(response);
    } catch (OncewardException.ResultUnreadable e) {
      Transport.LOG.log(WARNING, "Replays will fail: {0}", e.getMessage());
      return value;
    }
  }

  private Result<T> replay(Replay replay) {
    if (replay.getState() == KeyState.KEY_STATE_FAILED) {
      throw client.json.restore(replay);
    }
    if (replay.getResponse().getBodyOmitted()) {
      throw new OncewardException.ResultOmitted();
    }
    return new Result<>(decode(replay.getResponse()), true, true);
  }

  @SuppressWarnings("unchecked")
  private @Nullable T decode(StoredResponse response) {
    try {
      return (T) client.codec.decode(response.getBody().toByteArray(), resultType);
    } catch (Exception e) {
      throw new OncewardException.ResultUnreadable(resultType, e);
    }
  }
}
