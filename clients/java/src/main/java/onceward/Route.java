package onceward;

import jakarta.servlet.http.HttpServletRequest;
import java.time.Duration;
import java.util.Optional;
import java.util.Set;
import java.util.function.Function;
import org.jspecify.annotations.Nullable;

/** The options of one filter, as {@link IdempotencyFilterBuilder} describes them. */
record Route(
    Onceward client,
    Optional<Function<HttpServletRequest, @Nullable String>> tenant,
    String operation,
    Set<String> methods,
    String keyHeader,
    boolean keyRequired,
    boolean keyAlone,
    Duration maxWait,
    Optional<Duration> lease,
    Optional<Duration> retention,
    int maxRequestBytes,
    boolean rerun,
    IdempotencyFilter.@Nullable Recovery recovery,
    @Nullable String errorPage) {}
