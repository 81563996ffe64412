package onceward;

/** Thrown by work that has left nothing half done. The key is released for the next call. */
public class RetryableException extends OncewardException {
  private static final long serialVersionUID = 1;

  public RetryableException(String message) {
    super("retryable", message);
  }

  @SuppressWarnings("this-escape")
  public RetryableException(String message, Throwable cause) {
    this(message);
    initCause(cause);
  }
}
