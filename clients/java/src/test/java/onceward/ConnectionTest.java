package onceward;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;
import static org.junit.jupiter.api.Assertions.fail;

import io.grpc.Metadata;
import io.grpc.ServerCall;
import io.grpc.ServerServiceDefinition;
import io.grpc.Status;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.api.trace.TraceFlags;
import io.opentelemetry.api.trace.TraceState;
import java.net.InetSocketAddress;
import java.nio.file.Path;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import onceward.v1.BeginRequest;
import onceward.v1.BeginResponse;
import onceward.v1.IdempotencyServiceGrpc;
import onceward.v1.LookupRequest;
import org.jspecify.annotations.NullUnmarked;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;

@NullUnmarked
@Timeout(120)
class ConnectionTest {
  @TempDir Path folder;

  static Result<String> run(OncewardBuilder options) {
    try (Onceward once = options.build()) {
      return once.call("test", Onceward.newKey(), String.class).run(attempt -> "done");
    }
  }

  String execute(String command) throws Exception {
    Process process = new ProcessBuilder("sh", "-ec", command).directory(folder.toFile()).start();
    String output = new String(process.getInputStream().readAllBytes(), UTF_8);
    assertEquals(0, process.waitFor(), command);
    return output;
  }

  @ParameterizedTest
  @ValueSource(strings = {"", "host", "ftp://h:1", "http://h:1/x", "h:99999", "https://u:secret@h"})
  void aBadUrlIsRefusedWithoutEchoingIt(String url) {
    var error = assertThrows(IllegalArgumentException.class, Onceward.builder().url(url)::build);
    assertTrue(error.getMessage().contains("host:port"));
    assertFalse(error.getMessage().contains("secret"));
  }

  @Test
  void certificatesAreNeverIgnored() {
    var options = Onceward.builder().url("localhost:1").caCertificate(Path.of("ca.pem"));
    assertThrows(IllegalArgumentException.class, options::build);
  }

  @Test
  void mutualTlsAndAToken() throws Exception {
    String request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
    execute(request + " -subj /CN=ca -keyout ca.key -out ca.pem");
    execute(
        request
            + " -subj /CN=peer -keyout peer.key -out peer.pem -CA ca.pem -CAkey ca.key"
            + " -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE");
    String token =
        execute(
            Path.of(Server.BINARY).toAbsolutePath()
                + " token create --auth-file auth.toml --name java --namespace default");
    Path ca = folder.resolve("ca.pem");
    Path certificate = folder.resolve("peer.pem");
    Path key = folder.resolve("peer.key");
    try (Server server =
        Server.start(
            folder.resolve("db"),
            "127.0.0.1:0",
            "--auth-file=" + folder.resolve("auth.toml"),
            "--tls-cert=" + certificate,
            "--tls-key=" + key,
            "--tls-client-ca=" + ca)) {
      var options = Onceward.builder().url("HTTPS://localhost:" + server.url().getPort() + "/");
      options.caCertificate(ca).clientCertificate(certificate, key);
      assertTrue(run(options.token(token)).recorded());
      var error = assertThrows(OncewardException.Rejected.class, () -> run(options.token("other")));
      assertEquals("UNAUTHENTICATED", error.reason());
    }
  }

  @Test
  @SuppressWarnings("try")
  void callsSpreadOverAllAddressesAndSurviveOne() throws Exception {
    String open = "--insecure-no-auth";
    try (Server first = Server.start(folder.resolve("a"), "127.0.0.1:0", open);
        Server second =
            Server.start(folder.resolve("b"), "127.0.0.2:" + first.url().getPort(), open);
        Onceward direct = first.client();
        Onceward once = Onceward.builder().url("replicas.test:" + first.url().getPort()).build()) {
      // The two share no database, so a lookup tells which of them answered.
      var id = once.keyId("", "test", "only-on-the-first");
      direct.rpc().begin(BeginRequest.newBuilder().setId(id).build());
      var lookup = LookupRequest.newBuilder().setId(id).build();
      boolean firstAnswer = once.rpc().lookup(lookup).hasRecord();
      while (once.rpc().lookup(lookup).hasRecord() == firstAnswer) {
        Thread.sleep(10);
      }
      second.close();
      assertTrue(once.call("test", "key", String.class).run(attempt -> "done").recorded());
    }
  }

  @Test
  @SuppressWarnings("try")
  void theTraceIsPassedOnAndAnUnknownOutcomeRunsNothing() throws Exception {
    var headers = new CompletableFuture<Metadata>();
    var begin = new CompletableFuture<BeginRequest>();
    var service =
        ServerServiceDefinition.builder(IdempotencyServiceGrpc.SERVICE_NAME)
            .addMethod(
                IdempotencyServiceGrpc.getBeginMethod(),
                (call, metadata) -> {
                  headers.complete(metadata);
                  call.request(1);
                  return new ServerCall.Listener<BeginRequest>() {
                    @Override
                    public void onMessage(BeginRequest request) {
                      begin.complete(request);
                      call.sendHeaders(new Metadata());
                      call.sendMessage(BeginResponse.getDefaultInstance());
                      call.close(Status.OK, new Metadata());
                    }
                  };
                });
    var server =
        NettyServerBuilder.forAddress(new InetSocketAddress("localhost", 0))
            .addService(service.build())
            .build()
            .start();
    String traceId = "4bf92f3577b34da6a3ce929d0e0e4736";
    TraceState state = TraceState.builder().put("vendor", "1").build();
    var span = SpanContext.create(traceId, "00f067aa0ba902b7", TraceFlags.getSampled(), state);
    try (Onceward once = Onceward.builder().url("localhost:" + server.getPort()).build();
        var scope = Span.wrap(span).makeCurrent()) {
      var call = once.call("test", "key", String.class).label("host", "mine");
      assertThrows(OncewardException.Rejected.class, () -> call.run(attempt -> fail("ran")));
    } finally {
      server.shutdownNow();
    }
    assertEquals(
        "00-" + traceId + "-00f067aa0ba902b7-01",
        headers.get().get(CallMetadata.key("traceparent")));
    assertEquals("vendor=1", headers.get().get(CallMetadata.key("tracestate")));
    assertEquals(Map.of("host", "mine", "trace_id", traceId), begin.get().getLabelsMap());
  }

  @Test
  void aClosedClientRunsNothing() {
    Onceward once = Onceward.builder().build();
    once.close();
    var call = once.call("test", "key", String.class);
    assertThrows(OncewardException.Unavailable.class, () -> call.run(attempt -> fail("ran")));
  }
}
