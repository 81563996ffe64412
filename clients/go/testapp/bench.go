package main

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"sync"
	"time"

	"onceward.invalid/onceward"
)

func (a app) bench(w http.ResponseWriter, r *http.Request) {
	request := decode[struct {
		Callers int
		Seconds float64
	}](r.Body)
	latencies := make([][]float64, request.Callers)
	failures := make([]error, request.Callers)
	start := time.Now()
	var callers sync.WaitGroup
	for i := range request.Callers {
		callers.Go(func() {
			for more := true; more; more = failures[i] == nil && time.Since(start).Seconds() < request.Seconds {
				began := time.Now()
				failures[i] = a.cycle()
				latencies[i] = append(latencies[i], time.Since(began).Seconds()*1000)
			}
		})
	}
	callers.Wait()
	seconds := time.Since(start).Seconds()
	if err := errors.Join(failures...); err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	all := slices.Concat(latencies...)
	slices.Sort(all)
	reply(w, map[string]any{"cycles": len(all), "seconds": seconds, "p50_ms": all[len(all)/2], "p99_ms": all[len(all)*99/100]})
}

func (a app) cycle() error {
	result, err := onceward.Run(context.Background(), a.once, onceward.Job[string]{
		Operation: "bench", Key: onceward.NewKey(), Payload: struct {
			Amount int `json:"amount"`
		}{100},
		Work: func(context.Context, *onceward.Attempt) (string, error) { return benchBody[:254], nil },
	})
	if err == nil && !result.Recorded {
		return errors.New("a result was not recorded")
	}
	return err
}
