package onceward;

import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.TlsChannelCredentials;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.net.URISyntaxException;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Objects;
import java.util.concurrent.TimeUnit;
import org.jspecify.annotations.Nullable;
import tools.jackson.databind.json.JsonMapper;

/** The options of a client. */
public final class OncewardBuilder {
  private static final String URL_FORMS =
      "url must be host:port, http://host:port or https://host:port";

  private String url = environment("ONCEWARD_URL", "http://127.0.0.1:50051");
  private String token = environment("ONCEWARD_TOKEN", "");
  private String namespace = environment("ONCEWARD_NAMESPACE", "");
  private Duration retryTime = Duration.ofSeconds(10);
  private JsonMapper mapper = Json.DEFAULT_MAPPER;
  private @Nullable Codec codec;
  private @Nullable Path caCertificate;
  private @Nullable Identity identity;

  private record Identity(Path certificate, Path key) {}

  OncewardBuilder() {}

  /** Sets {@code host:port}, {@code http://host:port} or, for TLS, {@code https://host:port}. */
  public OncewardBuilder url(String url) {
    this.url = url.strip();
    return this;
  }

  /** Sets the bearer token. */
  public OncewardBuilder token(String token) {
    this.token = token.strip();
    return this;
  }

  /** Names the calling service. */
  public OncewardBuilder namespace(String namespace) {
    this.namespace = Objects.requireNonNull(namespace, "namespace");
    return this;
  }

  /** Sets how long a caller waits while a call that failed in transit is resent. */
  public OncewardBuilder retryTime(Duration retryTime) {
    if (retryTime.isNegative()) {
      throw new IllegalArgumentException("retryTime must not be negative");
    }
    this.retryTime = retryTime;
    return this;
  }

  /** Sets the mapper for payloads, results and the details of permanent errors. */
  public OncewardBuilder mapper(JsonMapper mapper) {
    this.mapper = Objects.requireNonNull(mapper, "mapper");
    return this;
  }

  /** Stores results in another format than JSON. */
  public OncewardBuilder codec(Codec codec) {
    this.codec = Objects.requireNonNull(codec, "codec");
    return this;
  }

  /** Trusts this PEM file in place of the JVM's authorities. */
  public OncewardBuilder caCertificate(Path pem) {
    this.caCertificate = Objects.requireNonNull(pem, "pem");
    return this;
  }

  /** Presents a client certificate. Both files are PEM, and the key is unencrypted PKCS #8. */
  public OncewardBuilder clientCertificate(Path certificate, Path key) {
    this.identity = new Identity(certificate, key);
    return this;
  }

  /** Makes the client. It connects at its first call. */
  public Onceward build() {
    if (!token.chars().allMatch(c -> c > ' ' && c <= '~')) {
      throw new IllegalArgumentException("token must be visible ASCII");
    }
    URI address = address();
    boolean tls = "https".equalsIgnoreCase(address.getScheme());
    int port = address.getPort() >= 0 ? address.getPort() : tls ? 443 : 80;
    var channel =
        Grpc.newChannelBuilder(
                "dns:///" + escaped(address.getHost()) + ":" + port, credentials(tls))
            .defaultLoadBalancingPolicy("round_robin")
            .disableServiceConfigLookUp()
            .keepAliveTime(10, TimeUnit.SECONDS)
            .keepAliveTimeout(5, TimeUnit.SECONDS)
            .directExecutor()
            .intercept(new CallMetadata(token))
            .build();
    Json json = new Json(mapper);
    return new Onceward(
        new Transport(channel, retryTime),
        namespace.isEmpty() ? "default" : namespace,
        json,
        codec == null ? json : codec);
  }

  /** Its messages leave the URL out, since a mistaken one may hold a password. */
  private URI address() {
    boolean bare = !url.contains("://");
    URI address;
    try {
      address = new URI(bare ? "http://" + url : url);
    } catch (URISyntaxException e) {
      throw new IllegalArgumentException(URL_FORMS + ": " + e.getReason());
    }
    if (address.getHost() == null
        || !address.getScheme().matches("(?i)https?")
        || !address.getRawPath().matches("/?")
        || address.getRawUserInfo() != null
        || address.getRawQuery() != null
        || address.getPort() > 65535
        || (bare && address.getPort() < 0)) {
      throw new IllegalArgumentException(URL_FORMS);
    }
    return address;
  }

  /** The brackets of an IPv6 address may not stand in the path of a gRPC target. */
  private static String escaped(String host) {
    return host.replace("[", "%5B").replace("]", "%5D");
  }

  private ChannelCredentials credentials(boolean tls) {
    if (!tls) {
      if (caCertificate != null || identity != null) {
        throw new IllegalArgumentException("certificates need a url that starts with https://");
      }
      return InsecureChannelCredentials.create();
    }
    TlsChannelCredentials.Builder credentials = TlsChannelCredentials.newBuilder();
    try {
      if (caCertificate != null) {
        credentials.trustManager(caCertificate.toFile());
      }
      if (identity != null) {
        credentials.keyManager(identity.certificate().toFile(), identity.key().toFile());
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
    return credentials.build();
  }

  private static String environment(String name, String fallback) {
    String value = System.getenv(name);
    return value == null || value.isBlank() ? fallback : value.strip();
  }
}
