package onceward;

import jakarta.servlet.AsyncContext;
import jakarta.servlet.AsyncEvent;
import jakarta.servlet.AsyncListener;
import jakarta.servlet.DispatcherType;
import jakarta.servlet.FilterChain;
import jakarta.servlet.RequestDispatcher;
import jakarta.servlet.ServletException;
import jakarta.servlet.ServletRequest;
import jakarta.servlet.ServletResponse;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.time.Duration;
import java.util.Locale;
import java.util.Set;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.Nullable;

/** One request that holds its key: runs the handler, ends the attempt, then answers. */
final class Exchange implements AsyncListener {
  private static final Set<Integer> RELEASING = Set.of(401, 403, 408, 409, 423, 425, 429);

  private enum Outcome {
    FINAL,
    RETRYABLE,
    IN_DOUBT
  }

  final Attempt attempt;
  final HeldResponse response;
  private final Route route;
  private final HttpServletRequest request;
  private final HttpServletResponse realResponse;
  private final RequestBody body;
  private volatile boolean recovering;
  private volatile int asyncCycles;
  private volatile @Nullable String asyncFailure;
  private int dispatchDepth;
  private boolean ended;

  Exchange(
      Route route,
      Attempt attempt,
      HttpServletRequest request,
      RequestBody body,
      HttpServletResponse response) {
    this.route = route;
    this.attempt = attempt;
    this.request = request;
    this.body = body;
    realResponse = response;
    this.response = new HeldResponse(request, response, route.errorPage());
  }

  void run(FilterChain chain) throws IOException, ServletException {
    dispatch(
        () -> {
          IdempotencyFilter.Recovery recovery = route.recovery();
          if (attempt.recovering() && recovery != null) {
            recovering = true;
            if (recovery.recover(heldRequest(), response)) {
              return;
            }
            if (attempt.leaseLost()) {
              throw new OncewardException.LeaseLost();
            }
            recovering = false;
            response.retract();
          }
          chain.doFilter(heldRequest(), response);
        });
  }

  /** Meets the request again: in an async dispatch, a forward, or a second filter's mapping. */
  void resume(ServletRequest again, ServletResponse againResponse, FilterChain chain)
      throws IOException, ServletException {
    if (again.getDispatcherType() != DispatcherType.ASYNC || dispatchDepth > 0) {
      chain.doFilter(again, againResponse);
      return;
    }
    dispatch(() -> chain.doFilter(again, againResponse));
  }

  private HeldRequest heldRequest() {
    return new HeldRequest(request, body.bytes(), this);
  }

  private interface Handler {
    void run() throws IOException, ServletException;
  }

  private void dispatch(Handler handler) throws IOException, ServletException {
    int cyclesBefore = asyncCycles;
    dispatchDepth++;
    try {
      attempt.startWork();
      try {
        handler.run();
      } finally {
        attempt.stopWork();
      }
    } catch (Throwable error) {
      if (!end(error)) {
        return;
      }
      throw error;
    } finally {
      dispatchDepth--;
    }
    if (asyncCycles == 0 && request.isAsyncStarted()) {
      // The handler unwrapped the request, and may write where the filter can't see.
      follow(request.getAsyncContext());
      response.stream();
    }
    if (asyncCycles == cyclesBefore) {
      end(null);
    }
  }

  /** Keeps the attempt open past this dispatch, and ends it before the response is closed. */
  synchronized AsyncContext follow(AsyncContext context) {
    asyncCycles++;
    context.addListener(this);
    return Proxies.forwarding(
        AsyncContext.class,
        context,
        method -> {
          if (method.equals("complete")) {
            endAsync();
          }
        });
  }

  @Override
  public void onStartAsync(AsyncEvent event) {}

  @Override
  public void onTimeout(AsyncEvent event) {
    asyncFailure = "the request timed out";
  }

  @Override
  public void onError(AsyncEvent event) {
    asyncFailure = "the asynchronous request failed";
  }

  @Override
  public void onComplete(AsyncEvent event) {
    endAsync();
  }

  private synchronized void endAsync() {
    if (ended) {
      return;
    }
    try {
      // Set when a dispatch that the filter is not mapped to has thrown.
      end(
          request.getAttribute(RequestDispatcher.ERROR_EXCEPTION) instanceof Throwable e
              ? e
              : null);
    } catch (IOException clientGone) {
      // The attempt has ended, and nobody is left to answer.
    }
  }

  /** Returns false if the lease was lost and the client has been told so. */
  private synchronized boolean end(@Nullable Throwable thrown) throws IOException {
    if (ended) {
      return true;
    }
    ended = true;
    StoredResponse stored;
    try {
      stored = response.seal();
    } catch (RuntimeException | Error e) {
      attempt.leaveInDoubt(e.getClass().getName());
      throw e;
    }
    String failure = thrown == null ? asyncFailure : thrown.getClass().getName();
    try {
      if (failure == null) {
        record(outcome(stored.getStatusCode()), "HTTP " + stored.getStatusCode(), stored);
      } else {
        record(unclassified(), failure, stored);
      }
    } catch (OncewardException.LeaseLost lost) {
      if (response.retract()) {
        Problem.sendInProgress(realResponse, Duration.ZERO);
        return false;
      }
    }
    // After a throw the container answers.
    if (thrown == null) {
      response.stream();
    }
    return true;
  }

  private void record(Outcome outcome, String reason, StoredResponse stored) {
    if (outcome == Outcome.FINAL && stored.getStatusCode() < 400) {
      attempt.complete(stored);
    } else if (outcome == Outcome.FINAL) {
      attempt.failForGood(reason, stored);
    } else if (outcome == Outcome.RETRYABLE && !recovering) {
      attempt.release(reason, route.rerun() || attempt.recovering());
    } else {
      attempt.leaveInDoubt(reason);
    }
  }

  private Outcome outcome(int status) {
    String declared = response.outcome();
    if (declared != null) {
      return switch (declared.strip().toLowerCase(Locale.ROOT)) {
        case "final" -> Outcome.FINAL;
        case "retryable" -> Outcome.RETRYABLE;
        default -> Outcome.IN_DOUBT;
      };
    }
    if (RELEASING.contains(status)) {
      return Outcome.RETRYABLE;
    }
    return status >= 200 && status < 500 ? Outcome.FINAL : unclassified();
  }

  private Outcome unclassified() {
    return route.rerun() ? Outcome.RETRYABLE : Outcome.IN_DOUBT;
  }
}
