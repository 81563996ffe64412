package onceward;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import java.lang.reflect.Type;
import java.util.Comparator;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Set;
import onceward.v1.Replay;
import onceward.v1.StoredResponse;
import org.jspecify.annotations.Nullable;
import tools.jackson.core.JacksonException;
import tools.jackson.core.JsonGenerator;
import tools.jackson.databind.DeserializationFeature;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.SerializationContext;
import tools.jackson.databind.SerializationFeature;
import tools.jackson.databind.ValueSerializer;
import tools.jackson.databind.cfg.DateTimeFeature;
import tools.jackson.databind.json.JsonMapper;
import tools.jackson.databind.module.SimpleModule;

/** The JSON forms of payloads, results and permanent errors. */
final class Json implements Codec {
  static final JsonMapper DEFAULT_MAPPER =
      JsonMapper.builder()
          .enable(SerializationFeature.FAIL_ON_EMPTY_BEANS)
          .disable(DateTimeFeature.ADJUST_DATES_TO_CONTEXT_TIME_ZONE)
          .enable(DateTimeFeature.WRITE_DATES_WITH_ZONE_ID)
          .build();

  private final JsonMapper mapper;
  private final JsonMapper payloadMapper;

  Json(JsonMapper mapper) {
    this.mapper = mapper;
    payloadMapper =
        mapper
            .rebuild()
            // Written as {}, all objects without visible properties would be one request.
            .enable(SerializationFeature.FAIL_ON_EMPTY_BEANS)
            // So that maps inside a set sort the same way every time.
            .enable(SerializationFeature.ORDER_MAP_ENTRIES_BY_KEYS)
            .addModule(new SimpleModule("onceward").addSerializer(Set.class, new SortedSets()))
            .build();
  }

  @Override
  public byte[] encode(@Nullable Object value, Type type) {
    return mapper.writerFor(mapper.constructType(type)).writeValueAsBytes(value);
  }

  @Override
  public @Nullable Object decode(byte[] bytes, Type type) {
    return bytes.length == 0 ? null : mapper.readValue(bytes, mapper.constructType(type));
  }

  ByteString payload(@Nullable Object payload) {
    try {
      return UnsafeByteOperations.unsafeWrap(payloadMapper.writeValueAsBytes(payload));
    } catch (JacksonException e) {
      throw new IllegalArgumentException("payload can't be written as JSON: " + e.getMessage(), e);
    }
  }

  StoredResponse store(PermanentException error) {
    Map<String, @Nullable Object> body = new LinkedHashMap<>();
    body.put("message", error.getMessage());
    body.put("details", error.details);
    return Stored.encode(this, body, Map.class);
  }

  PermanentException restore(Replay replay) {
    try {
      Object json =
          mapper
              .readerFor(Object.class)
              .with(DeserializationFeature.USE_BIG_DECIMAL_FOR_FLOATS)
              .readValue(replay.getResponse().getBody().toByteArray());
      if (json instanceof Map<?, ?> body && body.get("message") instanceof String message) {
        return new PermanentException(message, body.get("details"), mapper);
      }
    } catch (JacksonException notJson) {
      // An operator or an HTTP route may have stored any body.
    }
    return new PermanentException(replay.getReason());
  }

  /** The order of a set can differ between two JVMs, and the order of a JSON array counts. */
  @SuppressWarnings("rawtypes")
  private static final class SortedSets extends ValueSerializer<Set> {
    @Override
    public void serialize(Set set, JsonGenerator generator, SerializationContext context) {
      generator.writeStartArray();
      ((Set<?>) set)
          .stream()
              .map(item -> context.<JsonNode>valueToTree(item))
              .sorted(Comparator.comparing(JsonNode::toString))
              .forEach(generator::writeTree);
      generator.writeEndArray();
    }
  }
}
