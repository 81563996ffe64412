package onceward_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	"onceward.invalid/onceward"
)

func TestFirstValueEqualsItsReplay(t *testing.T) {
	type booking struct {
		At     time.Time
		Extra  any
		hidden int
	}
	client := connect(t, onceward.Config{})
	job := returning("k", booking{At: time.Now().UTC(), Extra: int64(1<<53 + 1), hidden: 1})
	first := must(onceward.Run(t.Context(), client, job))
	second := must(onceward.Run(t.Context(), client, job))
	equal(t, second.Replayed, true)
	equal(t, first.Value, second.Value)
	equal(t, first.Value.Extra, any(json.Number("9007199254740993")))

	_, err := onceward.Run(t.Context(), client, returning("k", 0))
	isError(t, err, onceward.ErrResultUnreadable)
}

type textCodec struct{}

func (textCodec) Marshal(value any) ([]byte, error) { return []byte(value.(string)), nil }

func (textCodec) Unmarshal(data []byte, pointer any) error {
	*pointer.(*any) = string(data)
	return nil
}

func TestCodec(t *testing.T) {
	client := connect(t, onceward.Config{})
	job := returning[any]("text", "not JSON")
	job.Codec = textCodec{}
	must(onceward.Run(t.Context(), client, job))
	equal(t, string(lookUp(t, client, "", "o", "text").Response.Body), "not JSON")
	equal(t, must(onceward.Run(t.Context(), client, job)).Value, "not JSON")

	panicking := returning[any]("number", 7)
	panicking.Codec = textCodec{}
	equal(t, must(onceward.Run(t.Context(), client, panicking)), onceward.Result[any]{Value: 7, Recorded: true})
	_, err := onceward.Run(t.Context(), client, panicking)
	isError(t, err, onceward.ErrResultOmitted)
}

func TestWrappedErrorsKeepTheirVerdict(t *testing.T) {
	client := connect(t, onceward.Config{})
	for key, c := range map[string]struct {
		err  error
		want string
	}{
		"permanent":      {fmt.Errorf("charging: %w", onceward.Permanent("declined", nil)), "FAILED"},
		"bare permanent": {fmt.Errorf("declined: %w", onceward.ErrPermanent), "FAILED"},
		"odd permanent":  {onceward.Permanent("\xff"+strings.Repeat("é", 600), make(chan int)), "FAILED"},
		"retryable":      {fmt.Errorf("charging: %w", onceward.Retryable(errors.New("refused"))), "RELEASED"},
		"outermost wins": {onceward.Retryable(onceward.Permanent("declined", nil)), "RELEASED"},
		"other code":     {onceward.ErrUnavailable, "IN_DOUBT"},
	} {
		_, err := onceward.Run(t.Context(), client, onceward.Job[int]{
			Operation: "o", Key: key, Work: func(context.Context, *onceward.Attempt) (int, error) { return 0, c.err },
		})
		equal(t, errors.Is(err, c.err), true)
		equal(t, err.Error(), c.err.Error())
		equal(t, key+" "+lookUp(t, client, "", "o", key).GetState().String(), key+" KEY_STATE_"+c.want)
	}
}

func TestPanicPassesOnAndLeavesDoubt(t *testing.T) {
	client := connect(t, onceward.Config{})
	job := onceward.Job[int]{Operation: "o", Key: "k", Work: func(context.Context, *onceward.Attempt) (int, error) { panic("work") }}
	run := func() { _, _ = onceward.Run(t.Context(), client, job) }
	equal(t, panicOf(run), "work")
	equal(t, lookUp(t, client, "", "o", "k").GetState(), stateInDoubt)

	job.Policy.Rerun = true
	job.Recover = func(context.Context, *onceward.Attempt) (int, bool, error) { panic("recover") }
	equal(t, panicOf(run), "recover")
	equal(t, lookUp(t, client, "", "o", "k").GetState(), stateInDoubt)

	job.Recover = nil
	equal(t, panicOf(run), "work")
	equal(t, lookUp(t, client, "", "o", "k").GetState(), stateReleased)
}

func TestRecoverThatWasCancelledKeepsTheDoubt(t *testing.T) {
	client := connect(t, onceward.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	runs := 0
	job := onceward.Job[int]{
		Operation: "o", Key: "k",
		Work: func(context.Context, *onceward.Attempt) (int, error) {
			runs++
			return 0, errors.New("timed out")
		},
		Recover: func(context.Context, *onceward.Attempt) (int, bool, error) {
			cancel()
			return 0, false, nil
		},
	}
	_, _ = onceward.Run(ctx, client, job)
	_, err := onceward.Run(ctx, client, job)
	isError(t, err, context.Canceled)
	equal(t, runs, 1)
	equal(t, lookUp(t, client, "", "o", "k").GetState(), stateInDoubt)
}

func TestLeaseIsRenewedWhileCancelledWorkGoesOn(t *testing.T) {
	client := connect(t, onceward.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	result := must(onceward.Run(ctx, client, onceward.Job[int]{
		Operation: "o", Key: "k", Policy: onceward.Policy{Lease: 150 * time.Millisecond},
		Work: func(context.Context, *onceward.Attempt) (int, error) {
			cancel()
			for range 2 {
				version := lookUp(t, client, "", "o", "k").Version
				eventually(t, "the lease is renewed", func() bool { return lookUp(t, client, "", "o", "k").Version != version })
			}
			return 7, nil
		},
	}))
	equal(t, result, onceward.Result[int]{Value: 7, Recorded: true})
}

func TestRunManyKeepsBadJobsApart(t *testing.T) {
	client := connect(t, onceward.Config{})
	jobs := []onceward.Job[int]{
		{Operation: "o", Key: "panic", Work: func(context.Context, *onceward.Attempt) (int, error) { panic("poison") }},
		{Operation: "o", Key: "exit", Work: func(context.Context, *onceward.Attempt) (int, error) { runtime.Goexit(); return 0, nil }},
		returning("not UTF-8 \xff", 0),
		{Operation: "o", Key: "no work"},
	}
	for i := range 600 {
		jobs = append(jobs, returning(fmt.Sprint(i), i))
	}
	outcomes := onceward.RunMany(t.Context(), client, len(jobs), jobs)
	for i, key := range []string{"panic", "exit"} {
		equal(t, outcomes[i].Err != nil, true)
		equal(t, lookUp(t, client, "", "o", key).GetState(), stateInDoubt)
	}
	isError(t, outcomes[2].Err, onceward.ErrRejected)
	isError(t, outcomes[3].Err, onceward.ErrRejected)
	for i, outcome := range outcomes[4:] {
		noError(t, outcome.Err)
		equal(t, outcome.Value, i)
	}
}
