package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"onceward.invalid/onceward"
)

var errListed = errors.New("listed as retryable")

type runRequest struct {
	Operation, Key, Tenant string
	Payload                map[string]any
	LeaseMS                *int64 `json:"lease_ms"`
	WaitMS                 *int64 `json:"wait_ms"`
	RetentionMS            *int64 `json:"retention_ms"`
	Recover, Rerun         bool
}

type step struct {
	Do, Message, Data string
	Value, Details    any
}

func (a app) run(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	reply(w, describe(onceward.Run(ctx, a.once, decode[runRequest](r.Body).job(a.once, cancel))))
}

func (a app) runMany(w http.ResponseWriter, r *http.Request) {
	request := decode[struct {
		Operation   string
		Keys        []string
		Concurrency int
	}](r.Body)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var jobs []onceward.Job[any]
	for _, key := range request.Keys {
		jobs = append(jobs, runRequest{Operation: request.Operation, Key: key}.job(a.once, cancel))
	}
	results := []any{}
	for _, outcome := range onceward.RunMany(ctx, a.once, request.Concurrency, jobs) {
		results = append(results, describe(outcome.Result, outcome.Err))
	}
	reply(w, map[string]any{"results": results})
}

func (request runRequest) job(once *onceward.Client, cancel context.CancelFunc) onceward.Job[any] {
	job := onceward.Job[any]{
		Operation: request.Operation, Key: request.Key, Tenant: request.Tenant,
		IsRetryable: func(err error) bool { return errors.Is(err, errListed) },
		Policy: onceward.Policy{
			Lease: duration(request.LeaseMS), Retention: duration(request.RetentionMS),
			Wait: duration(request.WaitMS), Rerun: request.Rerun,
		},
		Work: func(ctx context.Context, attempt *onceward.Attempt) (any, error) {
			value, _, err := request.follow(ctx, once, cancel, attempt, "work")
			return value, err
		},
	}
	if request.Payload != nil {
		job.Payload = request.Payload
	}
	if request.Recover {
		job.Recover = func(ctx context.Context, attempt *onceward.Attempt) (any, bool, error) {
			return request.follow(ctx, once, cancel, attempt, "recover")
		}
	}
	return job
}

// duration makes an explicit zero negative, because in Go zero means the default.
func duration(ms *int64) time.Duration {
	if ms == nil {
		return 0
	}
	return cmp.Or(time.Duration(*ms)*time.Millisecond, onceward.NoWait)
}

func (request runRequest) follow(ctx context.Context, once *onceward.Client, cancel context.CancelFunc, attempt *onceward.Attempt, phase string) (value any, found bool, err error) {
	clear(request.Payload)
	for {
		next := ask[step]("/step", http.Header{"Content-Type": {"application/json"}}, bytes.NewReader(must(json.Marshal(map[string]any{
			"key": request.Key, "phase": phase, "attempt_number": attempt.Number, "fencing_token": attempt.FencingToken,
			"checkpoint": string(attempt.LastCheckpoint()), "child_key": attempt.ChildKey("sms"),
		}))))
		switch next.Do {
		case "return":
			return next.Value, true, nil
		case "nothing":
			return nil, false, nil
		case "unserialisable":
			return make(chan int), true, nil
		case "permanent":
			err = onceward.Permanent(next.Message, next.Details)
		case "retryable":
			err = onceward.Retryable(errors.New("try again"))
		case "nested":
			_, err = onceward.Run(ctx, once, onceward.Job[any]{
				Operation: "nested", Key: request.Key,
				Work: func(context.Context, *onceward.Attempt) (any, error) {
					return nil, onceward.Retryable(errors.New("try again"))
				},
			})
		case "listed":
			err = errListed
		case "checkpoint":
			err = attempt.Checkpoint(ctx, []byte(next.Data))
		case "cancel":
			cancel()
			fallthrough
		case "await_lost":
			<-ctx.Done()
			err = ctx.Err()
		default:
			err = errors.New("the work failed")
		}
		if err != nil {
			return nil, false, err
		}
	}
}

func describe(result onceward.Result[any], err error) map[string]any {
	if e, ok := errors.AsType[*onceward.Error](err); ok {
		return map[string]any{"error": e.Code, "message": e.Message, "details": e.Details}
	}
	if err != nil {
		return map[string]any{"error": "other", "message": err.Error()}
	}
	if _, unserialisable := result.Value.(chan int); unserialisable {
		result.Value = nil
	}
	return map[string]any{"value": result.Value, "replayed": result.Replayed, "recorded": result.Recorded}
}
