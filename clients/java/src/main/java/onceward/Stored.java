package onceward;

import static java.lang.System.Logger.Level.WARNING;

import com.google.protobuf.ByteString;
import java.lang.reflect.Type;
import onceward.v1.Header;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.Nullable;

/** Makes responses that the service will take. The work is done by then, so nothing here throws. */
final class Stored {
  static final int MAX_BYTES = 1 << 20;
  private static final int MAX_HEADERS = 1000;

  private Stored() {}

  static StoredResponse encode(Codec codec, @Nullable Object value, Type type) {
    try {
      ByteString body = ByteString.copyFrom(codec.encode(value, type));
      return withinLimits(StoredResponse.newBuilder().setBody(body).build());
    } catch (Throwable e) {
      // Only the type is logged, because a codec's message may quote the value.
      Transport.LOG.log(
          WARNING, "A {0} is not stored: {1}", type.getTypeName(), e.getClass().getName());
      return omitted(0);
    }
  }

  static StoredResponse withinLimits(StoredResponse response) {
    long bytes = response.getBody().size();
    for (Header header : response.getHeadersList()) {
      bytes += header.getNameBytes().size() + header.getValueBytes().size();
    }
    boolean fits = bytes <= MAX_BYTES && response.getHeadersCount() <= MAX_HEADERS;
    return fits ? response : omitted(response.getStatusCode());
  }

  static StoredResponse omitted(int status) {
    return StoredResponse.newBuilder().setStatusCode(status).setBodyOmitted(true).build();
  }
}
