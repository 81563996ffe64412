// Command load runs closed-loop callers against one server, checks every answer, and prints one
// line of JSON with the field names of `onceward bench --json`.
package main

import (
	"crypto/rand"
	"encoding/json"
	"flag"
	"log"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/google/uuid"
)

const bodyBytes = 256

var (
	target   = flag.String("target", "", "redis, restate, unary or batch; or rpcs or wake, which print a line a case")
	asJSON   = flag.Bool("json", false, "call onceward with JSON over HTTP/1.1")
	other    = flag.String("other", "", "the host:port of the replica on which wake waits")
	address  = flag.String("address", "", "the server's host:port")
	callers  = flag.Int("callers", 1, "how many cycles are in flight")
	lanes    = flag.Int("lanes", 0, "how many pipelines or batches the callers share; 0 for one each")
	duration = flag.Duration("duration", time.Second, "how long to start new cycles")
	body     = make([]byte, bodyBytes)
)

// A lane runs some callers until the end, and returns how long each of their cycles took.
type lane func(callers int, end time.Time) []time.Duration

func main() {
	flag.Parse()
	// The collector would take time from the server under test.
	debug.SetGCPercent(1000)
	uuid.EnableRandPool()
	must(rand.Read(body))
	switch *target {
	case "rpcs":
		timeEachRPC()
		return
	case "wake":
		timeWaking()
		return
	}
	targets := map[string]func() lane{
		"redis": redisLane, "restate": restateLane, "unary": unaryLane, "batch": batchLane,
	}
	connect := targets[*target]
	if connect == nil || *callers < 1 || *lanes < 0 || *duration <= 0 {
		flag.Usage()
		os.Exit(2)
	}
	if *lanes == 0 || *lanes > *callers {
		*lanes = *callers
	}
	connected := make([]lane, *lanes)
	for i := range connected {
		connected[i] = connect()
	}

	time.AfterFunc(*duration+time.Minute, func() { log.Fatal("the server stopped answering") })
	results := make([][]time.Duration, *lanes)
	var running sync.WaitGroup
	started := time.Now()
	for i, run := range connected {
		running.Go(func() { results[i] = run((*callers+i) / *lanes, started.Add(*duration)) })
	}
	running.Wait()
	seconds := time.Since(started).Seconds()

	var usage syscall.Rusage
	check(syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	times := slices.Concat(results...)
	slices.Sort(times)
	check(json.NewEncoder(os.Stdout).Encode(map[string]any{
		"callers":           *callers,
		"cycles":            len(times),
		"cycles_per_second": float64(len(times)) / seconds,
		"p50_ms":            times[len(times)/2].Seconds() * 1000,
		"p99_ms":            times[len(times)*99/100].Seconds() * 1000,
		"generator_cores":   float64(usage.Utime.Nano()+usage.Stime.Nano()) / 1e9 / seconds,
	}))
}

// inStep makes a lane from a function that runs one cycle for each of the lane's callers.
func inStep(cycle func(callers int)) lane {
	return func(callers int, end time.Time) (times []time.Duration) {
		for started := time.Now(); started.Before(end); started = time.Now() {
			cycle(callers)
			took := time.Since(started)
			for range callers {
				times = append(times, took)
			}
		}
		return times
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
