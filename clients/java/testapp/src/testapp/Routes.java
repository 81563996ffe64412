package testapp;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.Objects.requireNonNullElse;

import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.util.Base64;
import org.springframework.web.bind.annotation.RequestMapping;
import org.springframework.web.bind.annotation.RestController;
import tools.jackson.databind.JsonNode;

/** The parts "http" and "routes". */
@RestController
class Routes {
  private static final byte[] BENCH_BODY = "x".repeat(256).getBytes(UTF_8);

  @RequestMapping("/http/bench")
  void bench(HttpServletResponse response) throws IOException {
    response.setContentType("text/plain");
    response.getOutputStream().write(BENCH_BODY);
  }

  @RequestMapping("/http/**")
  void handle(HttpServletRequest request, HttpServletResponse response) throws IOException {
    obey(ask("/handle", request, request.getInputStream().readAllBytes()), response);
  }

  boolean recover(HttpServletRequest request, HttpServletResponse response) throws IOException {
    JsonNode answer = ask("/recover", request, new byte[0]);
    boolean found = !answer.get("do").asString().equals("nothing");
    if (found) {
      obey(answer, response);
    }
    return found;
  }

  private static JsonNode ask(String path, HttpServletRequest request, byte[] body)
      throws IOException {
    String encoding = requireNonNullElse(request.getHeader("Accept-Encoding"), "");
    return Suite.ask(
        path, body, "X-Case", request.getHeader("X-Case"), "X-Accept-Encoding", encoding);
  }

  private static void obey(JsonNode answer, HttpServletResponse response) throws IOException {
    if (answer.get("do").asString().equals("throw")) {
      throw new IllegalStateException("told to throw");
    }
    response.setStatus(answer.get("status").asInt());
    for (JsonNode header : answer.get("headers")) {
      response.addHeader(header.get(0).asString(), header.get(1).asString());
    }
    for (JsonNode chunk : answer.get("chunks")) {
      response.getOutputStream().write(Base64.getDecoder().decode(chunk.asString()));
      if (answer.get("chunks").size() > 1) {
        response.flushBuffer();
      }
    }
    if (answer.path("then_throw").asBoolean(false)) {
      throw new IllegalStateException("told to throw");
    }
  }
}
