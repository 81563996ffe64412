package testapp;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.time.Duration;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeoutException;
import java.util.stream.LongStream;
import onceward.Attempt;
import onceward.Call;
import onceward.Onceward;
import onceward.OncewardException;
import onceward.PermanentException;
import onceward.Result;
import onceward.RetryableException;
import onceward.Work;
import org.springframework.web.bind.annotation.PostMapping;
import org.springframework.web.bind.annotation.RequestBody;
import org.springframework.web.bind.annotation.RestController;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.node.ObjectNode;

/** The part "helper". */
@RestController
class Helper {
  private static final Object NOTHING = new Object();
  private static final Object UNSERIALISABLE = new Object();

  private final Onceward once;

  Helper(Onceward once) {
    this.once = once;
  }

  @PostMapping("/run")
  Map<String, Object> run(@RequestBody JsonNode options) {
    try {
      return report(call(options.get("key").asString(), options), null);
    } catch (Exception e) {
      return report(null, e);
    } finally {
      Thread.interrupted();
    }
  }

  @PostMapping("/run-many")
  Map<String, Object> runMany(@RequestBody JsonNode options) throws InterruptedException {
    List<String> keys = options.get("keys").valueStream().map(JsonNode::asString).toList();
    var handled = once.runAll(keys, options.get("concurrency").asInt(), key -> call(key, options));
    return Map.of("results", handled.stream().map(h -> report(h.result(), h.error())).toList());
  }

  @PostMapping("/bench")
  Map<String, Object> bench(@RequestBody JsonNode options) throws Exception {
    int callers = options.get("callers").asInt();
    String result = "x".repeat(254);
    long start = System.nanoTime();
    long end = start + (long) (options.get("seconds").asDouble() * 1e9);
    Callable<LongStream> caller =
        () -> {
          LongStream.Builder latencies = LongStream.builder();
          do {
            long before = System.nanoTime();
            var call = once.call("bench", Onceward.newKey(), String.class);
            if (!call.payload(Map.of("amount", 100)).run(attempt -> result).recorded()) {
              throw new IllegalStateException("a result was not recorded");
            }
            latencies.add(System.nanoTime() - before);
          } while (System.nanoTime() < end);
          return latencies.build();
        };
    var pool = Executors.newFixedThreadPool(callers);
    try {
      var finished = pool.invokeAll(Collections.nCopies(callers, caller));
      double seconds = (System.nanoTime() - start) / 1e9;
      LongStream.Builder all = LongStream.builder();
      for (var latencies : finished) {
        latencies.get().forEach(all);
      }
      long[] nanos = all.build().sorted().toArray();
      return Map.of(
          "cycles",
          nanos.length,
          "seconds",
          seconds,
          "p50_ms",
          nanos[nanos.length / 2] / 1e6,
          "p99_ms",
          nanos[(int) (nanos.length * 0.99)] / 1e6);
    } finally {
      pool.shutdown();
    }
  }

  private Result<Object> call(String key, JsonNode options) throws Exception {
    Call<Object> call = once.call(options.get("operation").asString(), key, Object.class);
    call.retryOn(TimeoutException.class);
    options.optional("tenant").ifPresent(tenant -> call.tenant(tenant.asString()));
    options.optional("payload").ifPresent(call::payload);
    millis(options, "lease_ms").ifPresent(call::lease);
    millis(options, "wait_ms").ifPresent(call::waitUpTo);
    millis(options, "retention_ms").ifPresent(call::retention);
    if (options.path("rerun").asBoolean(false)) {
      call.rerun();
    }
    Work<Object, Exception> work = attempt -> step(key, "work", attempt, options);
    if (!options.path("recover").asBoolean(false)) {
      return call.run(work);
    }
    return call.run(
        work,
        attempt ->
            Optional.of(step(key, "recover", attempt, options))
                .filter(found -> !found.equals(NOTHING)));
  }

  private static Optional<Duration> millis(JsonNode options, String name) {
    return options.optional(name).map(value -> Duration.ofMillis(value.asLong()));
  }

  private Object step(String key, String phase, Attempt attempt, JsonNode options)
      throws Exception {
    if (options.get("payload") instanceof ObjectNode payload) {
      payload.removeAll();
    }
    var step =
        Map.of(
            "key",
            key,
            "phase",
            phase,
            "attempt_number",
            attempt.number(),
            "fencing_token",
            attempt.fencingToken(),
            "checkpoint",
            new String(attempt.lastCheckpoint(), UTF_8),
            "child_key",
            attempt.childKey("sms"));
    JsonNode answer =
        Suite.ask("/step", Suite.JSON.writeValueAsBytes(step), "Content-Type", "application/json");
    return switch (answer.get("do").asString()) {
      case "return" -> answer.get("value");
      case "nothing" -> NOTHING;
      case "unserialisable" -> UNSERIALISABLE;
      case "permanent" ->
          throw new PermanentException(answer.get("message").asString(), answer.get("details"));
      case "retryable" -> throw new RetryableException("told to");
      case "nested" -> once.call("nested", key, Object.class).run(Helper::askForRetry);
      case "listed" -> throw new TimeoutException("told to");
      case "checkpoint" -> {
        attempt.checkpoint(answer.get("data").asString().getBytes(UTF_8));
        yield step(key, phase, attempt, options);
      }
      case "cancel" -> {
        Thread.currentThread().interrupt();
        yield awaitInterrupt();
      }
      case "await_lost" -> awaitInterrupt();
      default -> throw new IllegalStateException("told to throw");
    };
  }

  private static Object askForRetry(Attempt attempt) {
    throw new RetryableException("told to");
  }

  private static Object awaitInterrupt() throws InterruptedException {
    Thread.sleep(Long.MAX_VALUE);
    throw new AssertionError();
  }

  private static Map<String, Object> report(Result<Object> result, Throwable error) {
    Map<String, Object> report = new LinkedHashMap<>();
    if (error == null) {
      report.put("value", UNSERIALISABLE.equals(result.value()) ? null : result.value());
      report.put("replayed", result.replayed());
      report.put("recorded", result.recorded());
      return report;
    }
    report.put("error", error instanceof OncewardException ours ? ours.code() : "other");
    report.put("message", error.getMessage());
    if (error instanceof PermanentException permanent) {
      report.put("details", permanent.details(Object.class));
    }
    return report;
  }
}
