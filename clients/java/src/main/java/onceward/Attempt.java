package onceward;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import com.google.protobuf.ByteString;
import io.opentelemetry.context.Context;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicLong;
import onceward.v1.Acquired;
import onceward.v1.BatchCall;
import onceward.v1.BatchResult;
import onceward.v1.BeginRequest;
import onceward.v1.CompleteRequest;
import onceward.v1.ExtendRequest;
import onceward.v1.FailRequest;
import onceward.v1.FailureKind;
import onceward.v1.KeyId;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.Nullable;

/**
 * The right to do the work for one key. Its lease is renewed in the background, and the thread that
 * runs the work is interrupted if the lease is lost.
 */
public final class Attempt {
  private static final int MAX_REASON_BYTES = 1024;
  private static final long MIN_RENEWAL_NANOS = MILLISECONDS.toNanos(10);

  private final Transport transport;
  private final KeyId id;
  private final String attemptId;
  private final Acquired acquired;
  private final Context trace = Context.current();
  private final AtomicLong checkpointSequence = new AtomicLong();
  private final Future<?> renewals;
  private volatile ByteString lastCheckpoint;
  private volatile boolean leaseLost;
  private @Nullable Thread worker;
  private boolean workerInterrupted;

  Attempt(Transport transport, BeginRequest request, Acquired acquired, long sentNanos) {
    this.transport = transport;
    this.acquired = acquired;
    id = request.getId();
    attemptId = request.getAttemptId();
    lastCheckpoint = acquired.getCheckpoint();
    long period = Math.max(Durations.nanos(acquired.getLease()) / 3, MIN_RENEWAL_NANOS);
    long first = period - (System.nanoTime() - sentNanos);
    renewals = transport.repeat(() -> renew(period), first, period);
  }

  /** Counts from 1. */
  public int number() {
    return acquired.getAttemptNumber();
  }

  /** Grows with every attempt on the key, so a store can refuse the writes of earlier ones. */
  public long fencingToken() {
    return acquired.getFencingToken();
  }

  /** Whether this attempt took over a key in doubt, so that the effect may have happened. */
  public boolean recovering() {
    return acquired.getRecovering();
  }

  /** Whether the service has said that this attempt is over. */
  public boolean leaseLost() {
    return leaseLost;
  }

  /** The last checkpoint that any attempt saved, or no bytes. */
  public byte[] lastCheckpoint() {
    return lastCheckpoint.toByteArray();
  }

  /** Saves up to 4 KiB for later attempts. Returns once they are durable, and throws otherwise. */
  public void checkpoint(byte[] data) {
    ByteString checkpoint = ByteString.copyFrom(data);
    var request =
        extension()
            .setCheckpoint(checkpoint)
            .setCheckpointSequence(checkpointSequence.incrementAndGet());
    BatchResult result =
        transport.send(BatchCall.newBuilder().setExtend(request).build(), trace).join();
    if (!result.hasExtend()) {
      noteLoss(result);
      throw leaseLost ? new OncewardException.LeaseLost() : OncewardException.of(result);
    }
    lastCheckpoint = checkpoint;
  }

  /** A key for a downstream call, the same on every attempt and in every language. */
  public String childKey(String name) {
    return childKey(id, Text.wellFormed("name", name));
  }

  static String childKey(KeyId id, String name) {
    Digest digest = new Digest().add(id.getNamespace()).add(id.getTenant());
    return digest.add(id.getOperation()).add(id.getKey()).add(name).hex().substring(0, 32);
  }

  private ExtendRequest.Builder extension() {
    return ExtendRequest.newBuilder().setId(id).setAttemptId(attemptId);
  }

  @SuppressWarnings("FutureReturnValueIgnored")
  private void renew(long periodNanos) {
    if (!leaseLost) {
      BatchCall call = BatchCall.newBuilder().setExtend(extension()).build();
      transport.send(call, trace, periodNanos).thenAccept(this::noteLoss);
    }
  }

  private synchronized void noteLoss(BatchResult result) {
    if (OncewardException.losesLease(result) && !leaseLost) {
      leaseLost = true;
      if (worker != null) {
        workerInterrupted = true;
        worker.interrupt();
      }
    }
  }

  /** From now until {@link #stopWork}, a lost lease interrupts this thread. */
  synchronized void startWork() {
    if (leaseLost) {
      throw new OncewardException.LeaseLost();
    }
    worker = Thread.currentThread();
  }

  /** Takes that interrupt back, so that it can't hit the thread's next task. */
  synchronized void stopWork() {
    worker = null;
    if (workerInterrupted) {
      Thread.interrupted();
    }
  }

  /** Ends the attempt with a result, and tells whether the service has it yet. */
  boolean complete(StoredResponse response) {
    var request = CompleteRequest.newBuilder().setId(id).setAttemptId(attemptId);
    return end(BatchCall.newBuilder().setComplete(request.setResponse(response)).build());
  }

  void failForGood(String reason, StoredResponse response) {
    fail(failure(FailureKind.FAILURE_KIND_PERMANENT, reason).setResponse(response));
  }

  void release(String reason, boolean doubtCleared) {
    fail(failure(FailureKind.FAILURE_KIND_RETRYABLE, reason).setDoubtCleared(doubtCleared));
  }

  void leaveInDoubt(String reason) {
    fail(failure(FailureKind.FAILURE_KIND_IN_DOUBT, reason));
  }

  private FailRequest.Builder failure(FailureKind kind, String reason) {
    return FailRequest.newBuilder()
        .setId(id)
        .setAttemptId(attemptId)
        .setKind(kind)
        .setReason(Text.cut(reason, MAX_REASON_BYTES));
  }

  private void fail(FailRequest.Builder request) {
    end(BatchCall.newBuilder().setFail(request).build());
  }

  /** Ignores interrupts: a cancelled caller must still say how its work ended. */
  private boolean end(BatchCall call) {
    // Read first, because a renewal that crosses this write is refused too.
    boolean lostBefore = leaseLost;
    try {
      BatchResult result = transport.send(call, trace).join();
      boolean recorded = result.hasComplete() || result.hasFail();
      if (Transport.failedInTransit(result)) {
        transport.sendInBackground(call, trace);
      } else if (OncewardException.losesLease(result)) {
        throw new OncewardException.LeaseLost();
      } else if (!recorded) {
        Transport.warnUnrecorded(call, result.getError().getMessage());
      }
      boolean isFinal =
          call.hasComplete() || call.getFail().getKind() == FailureKind.FAILURE_KIND_PERMANENT;
      if (lostBefore && !(recorded && isFinal)) {
        throw new OncewardException.LeaseLost();
      }
      return recorded;
    } finally {
      renewals.cancel(false);
      transport.leave();
    }
  }
}
