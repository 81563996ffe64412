package onceward;

import java.util.Objects;
import org.jspecify.annotations.Nullable;
import tools.jackson.databind.json.JsonMapper;

/**
 * Thrown by work that refuses for good, such as for a declined card. Every replay throws it again.
 * It is final because a replay could not restore a subclass.
 */
public final class PermanentException extends OncewardException {
  private static final long serialVersionUID = 1;

  final transient @Nullable Object details;
  private final JsonMapper mapper;

  public PermanentException(String message) {
    this(message, null);
  }

  /** The details are stored as JSON. */
  public PermanentException(String message, @Nullable Object details) {
    this(message, details, Json.DEFAULT_MAPPER);
  }

  PermanentException(String message, @Nullable Object details, JsonMapper mapper) {
    super("permanent", Objects.requireNonNull(message, "message"));
    this.details = details;
    this.mapper = mapper;
  }

  /** The details as this type, whether they were just thrown or come from a replay. */
  public <D> @Nullable D details(Class<D> type) {
    return type.isInstance(details) ? type.cast(details) : mapper.convertValue(details, type);
  }
}
