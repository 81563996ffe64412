package onceward;

import org.jspecify.annotations.Nullable;

/** Thrown by work that has left nothing half done. The key is released for the next call. */
public class RetryableException extends OncewardException {
  private static final long serialVersionUID = 1;

  /** When it last passed out of a guarded call, by {@link System#nanoTime}. */
  private transient volatile @Nullable Long passedNanos;

  public RetryableException(String message) {
    super("retryable", message);
  }

  @SuppressWarnings("this-escape")
  public RetryableException(String message, Throwable cause) {
    this(message);
    initCause(cause);
  }

  /** Notes that it leaves a call, and tells whether it has left another since that one started. */
  final boolean passOut(long startedNanos) {
    Long before = passedNanos;
    passedNanos = System.nanoTime();
    return before != null && before - startedNanos >= 0;
  }
}
