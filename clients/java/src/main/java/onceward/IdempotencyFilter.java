package onceward;

import static java.lang.System.Logger.Level.WARNING;
import static java.nio.charset.StandardCharsets.UTF_8;

import jakarta.servlet.DispatcherType;
import jakarta.servlet.Filter;
import jakarta.servlet.FilterChain;
import jakarta.servlet.ServletException;
import jakarta.servlet.ServletRequest;
import jakarta.servlet.ServletResponse;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.CancellationException;
import java.util.function.Function;
import onceward.v1.Header;
import onceward.v1.KeyState;
import onceward.v1.Replay;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.Nullable;

/**
 * Answers a repeated {@code Idempotency-Key} with the first response. Map it after authentication,
 * and before any filter that reads the body.
 */
public final class IdempotencyFilter implements Filter {
  private static final String EXCHANGE = Exchange.class.getName();
  private static final int MAX_TENANT_BYTES = 255;

  private final Route route;

  IdempotencyFilter(Route route) {
    this.route = route;
  }

  /** Keeps each tenant's keys apart. A keyed request without a tenant is refused. */
  public static IdempotencyFilterBuilder perTenant(
      Onceward client, Function<HttpServletRequest, @Nullable String> tenant) {
    return new IdempotencyFilterBuilder(client, Optional.of(tenant));
  }

  /** Shares keys among all callers: whoever repeats a request gets its first response. */
  public static IdempotencyFilterBuilder sharedByAllCallers(Onceward client) {
    return new IdempotencyFilterBuilder(client, Optional.empty());
  }

  /** The attempt that guards this request. Empty if it came without a key. */
  public static Optional<Attempt> attempt(ServletRequest request) {
    return request.getAttribute(EXCHANGE) instanceof Exchange exchange
        ? Optional.of(exchange.attempt)
        : Optional.empty();
  }

  /** Looks for the effect of a request whose key is in doubt. */
  @FunctionalInterface
  public interface Recovery {
    /** Writes the response and returns true if it finds the effect. On false the handler runs. */
    boolean recover(HttpServletRequest request, HttpServletResponse response)
        throws IOException, ServletException;
  }

  @Override
  public void doFilter(ServletRequest request, ServletResponse response, FilterChain chain)
      throws IOException, ServletException {
    if (request.getAttribute(EXCHANGE) instanceof Exchange exchange) {
      exchange.resume(request, response, chain);
    } else if (request.getDispatcherType() == DispatcherType.REQUEST
        && request instanceof HttpServletRequest http
        && response instanceof HttpServletResponse httpResponse
        && route.methods().contains(http.getMethod())) {
      guard(http, httpResponse, chain);
    } else {
      chain.doFilter(request, response);
    }
  }

  private void guard(HttpServletRequest request, HttpServletResponse response, FilterChain chain)
      throws IOException, ServletException {
    List<String> keyLines = Collections.list(request.getHeaders(route.keyHeader()));
    if (keyLines.isEmpty()) {
      if (route.keyRequired()) {
        Problem.KEY_MISSING.send(response, "Send a key in the " + route.keyHeader() + " header.");
      } else {
        chain.doFilter(request, response);
      }
      return;
    }
    String key = KeyHeader.parse(keyLines);
    if (key == null) {
      Problem.KEY_INVALID.send(
          response, route.keyHeader() + " must hold one key of 1 to 255 ASCII characters.");
      return;
    }
    String tenant = tenant(request);
    if (tenant == null) {
      Problem.TENANT_INVALID.send(
          response, "A request with a key must come from a known caller, named in 1 to 255 bytes.");
      return;
    }
    RequestBody body = RequestBody.read(request, route.maxRequestBytes());
    if (body == null) {
      Problem.REQUEST_TOO_LARGE.send(
          response, "A request with a key may hold " + route.maxRequestBytes() + " bytes.");
      return;
    }
    Claim claim;
    try {
      claim = call(key, tenant, request, body).begin(route.recovery() != null);
    } catch (OncewardException | CancellationException e) {
      refuse(response, e);
      return;
    }
    Attempt attempt = claim.attempt();
    if (attempt == null) {
      replay(claim.replay(), response);
      return;
    }
    var exchange = new Exchange(route, attempt, request, body, response);
    request.setAttribute(EXCHANGE, exchange);
    exchange.run(chain);
  }

  private @Nullable String tenant(HttpServletRequest request) {
    if (route.tenant().isEmpty()) {
      return "";
    }
    String tenant = route.tenant().get().apply(request);
    boolean valid =
        tenant != null
            && !tenant.isEmpty()
            && tenant.getBytes(UTF_8).length <= MAX_TENANT_BYTES
            && tenant.chars().noneMatch(Character::isISOControl)
            && Text.isWellFormed(tenant);
    return valid ? tenant : null;
  }

  private Call<Void> call(String key, String tenant, HttpServletRequest request, RequestBody body) {
    Call<Void> call = route.client().call(route.operation(), key, Void.class);
    call.tenant(tenant).waitUpTo(route.maxWait());
    route.lease().ifPresent(call::lease);
    route.retention().ifPresent(call::retention);
    if (route.rerun()) {
      call.rerun();
    }
    if (!route.keyAlone()) {
      Fingerprint fingerprint =
          Fingerprint.of(
              request.getMethod(),
              request.getRequestURI(),
              request.getQueryString(),
              request.getContentType(),
              body.compared());
      call.fingerprint(fingerprint.digest()).jsonPayload(fingerprint.json());
    }
    return call;
  }

  private static void refuse(HttpServletResponse response, RuntimeException error)
      throws IOException {
    if (error instanceof OncewardException.Conflict) {
      Problem.CONFLICT.send(response, "The key was used for a different request.");
    } else if (error instanceof OncewardException.InProgress inProgress) {
      Problem.sendInProgress(response, inProgress.retryAfter());
    } else if (error instanceof OncewardException.InDoubt) {
      Problem.OUTCOME_UNKNOWN.send(
          response, "An earlier request with this key may or may not have had its effect.");
    } else {
      Transport.LOG.log(WARNING, "Answering 503: {0}", error.getMessage());
      response.setHeader("Retry-After", "1");
      Problem.UNAVAILABLE.send(response, "The request was not run. Send it again with this key.");
    }
  }

  private static void replay(Replay replay, HttpServletResponse response) throws IOException {
    StoredResponse stored = replay.getResponse();
    int status = stored.getStatusCode();
    if (status < 200 || status > 599) {
      status = replay.getState() == KeyState.KEY_STATE_FAILED ? 400 : 200;
    }
    response.setHeader("Idempotent-Replayed", "true");
    if (stored.getBodyOmitted()) {
      Problem.sendResultOmitted(response, status);
      return;
    }
    response.setStatus(status);
    var seen = new HashSet<String>();
    for (Header header : HeldResponse.storable(stored.getHeadersList())) {
      if (seen.add(header.getName())) {
        response.setHeader(header.getName(), header.getValue());
      } else {
        response.addHeader(header.getName(), header.getValue());
      }
    }
    if (!stored.getBody().isEmpty()) {
      response.setContentLength(stored.getBody().size());
      stored.getBody().writeTo(response.getOutputStream());
    }
  }
}
