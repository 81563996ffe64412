package testapp;

import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/** Asks the suite what to do. */
final class Suite {
  static final JsonMapper JSON = new JsonMapper();
  private static final HttpClient HTTP =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  private Suite() {}

  static JsonNode ask(String path, byte[] body, String... headers) throws IOException {
    var request =
        HttpRequest.newBuilder(URI.create(System.getenv("SUITE_URL") + path))
            .headers(headers)
            .POST(HttpRequest.BodyPublishers.ofByteArray(body));
    try {
      return JSON.readTree(
          HTTP.send(request.build(), HttpResponse.BodyHandlers.ofByteArray()).body());
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new IOException(e);
    }
  }
}
