package onceward;

import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.time.Duration;
import java.util.Locale;
import tools.jackson.databind.node.ObjectNode;

/** The filter's own answers, as problem documents. */
enum Problem {
  KEY_MISSING(400, "The idempotency key is missing"),
  KEY_INVALID(400, "The idempotency key is invalid"),
  TENANT_INVALID(400, "The tenant is missing or invalid"),
  REQUEST_TOO_LARGE(413, "The request is too large"),
  CONFLICT(422, "The idempotency key is already used"),
  IN_PROGRESS(409, "The request is in progress"),
  OUTCOME_UNKNOWN(500, "The outcome is unknown"),
  RESULT_OMITTED(500, "The response was not stored"),
  UNAVAILABLE(503, "The idempotency service is unavailable");

  private final int status;
  private final String title;

  Problem(int status, String title) {
    this.status = status;
    this.title = title;
  }

  void send(HttpServletResponse response, String detail) throws IOException {
    write(response, status, document(detail));
  }

  static void sendInProgress(HttpServletResponse response, Duration retryAfter) throws IOException {
    long seconds = Math.max(1, retryAfter.plusNanos(999_999_999).toSeconds());
    response.setHeader("Retry-After", Long.toString(seconds));
    IN_PROGRESS.send(response, "Another request holds this key. Ask again for its response.");
  }

  static void sendResultOmitted(HttpServletResponse response, int originalStatus)
      throws IOException {
    ObjectNode document =
        RESULT_OMITTED.document("The request was handled, but its response can't be replayed.");
    write(response, RESULT_OMITTED.status, document.put("original_status", originalStatus));
  }

  /** Leaves the handler's message out, as containers do by default. */
  static void sendPlain(HttpServletResponse response, int status) throws IOException {
    ObjectNode document = Json.DEFAULT_MAPPER.createObjectNode();
    write(response, status, document.put("type", "about:blank").put("status", status));
  }

  private ObjectNode document(String detail) {
    return Json.DEFAULT_MAPPER
        .createObjectNode()
        .put("type", "urn:onceward:problem:" + name().toLowerCase(Locale.ROOT).replace('_', '-'))
        .put("title", title)
        .put("status", status)
        .put("detail", detail);
  }

  private static void write(HttpServletResponse response, int status, ObjectNode document)
      throws IOException {
    response.setStatus(status);
    response.setContentType("application/problem+json");
    response.getOutputStream().write(Json.DEFAULT_MAPPER.writeValueAsBytes(document));
  }
}
