package onceward

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"time"

	pb "onceward.invalid/onceward/oncewardpb"
)

// Attempt is one holder's turn at a key. It is safe for concurrent use.
type Attempt struct {
	// Number counts from 1.
	Number uint32
	// FencingToken grows with every attempt on the key.
	FencingToken uint64

	client     *Client
	key        *pb.KeyId
	id         string
	cancelWork context.CancelCauseFunc

	mu            sync.Mutex
	lost          error
	checkpoint    []byte
	sentSequence  uint64
	savedSequence uint64
}

type attemptKey struct{}

// AttemptFrom gives a guarded handler its attempt. It returns nil for a request
// that came without a key.
func AttemptFrom(ctx context.Context) *Attempt {
	a, _ := ctx.Value(attemptKey{}).(*Attempt)
	return a
}

// ChildKey derives a key for a downstream call. It is the same on every attempt.
func (a *Attempt) ChildKey(name string) string {
	return newDigest(a.key.Namespace, a.key.Tenant, a.key.Operation, a.key.Key, name).String()[:32]
}

// LastCheckpoint is the latest one that this attempt or an earlier one saved.
func (a *Attempt) LastCheckpoint() []byte {
	a.mu.Lock()
	defer a.mu.Unlock()
	return bytes.Clone(a.checkpoint)
}

// Checkpoint saves up to 4 KiB for later attempts. It is durable if the error is nil.
func (a *Attempt) Checkpoint(ctx context.Context, data []byte) error {
	data = bytes.Clone(data)
	a.mu.Lock()
	a.sentSequence++
	sequence := a.sentSequence
	a.mu.Unlock()

	if err := a.extend(ctx, data, sequence); err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if sequence > a.savedSequence {
		a.checkpoint, a.savedSequence = data, sequence
	}
	return nil
}

func (a *Attempt) extend(ctx context.Context, checkpoint []byte, sequence uint64) error {
	call := &pb.BatchCall{Call: &pb.BatchCall_Extend{Extend: &pb.ExtendRequest{
		Id: a.key, AttemptId: a.id, Checkpoint: checkpoint, CheckpointSequence: sequence,
	}}}
	err := a.client.resend(ctx, a.client.retryTime, func() error { return a.client.calls.write(ctx, call) })
	if errors.Is(err, ErrLeaseLost) {
		a.mu.Lock()
		a.lost = err
		a.mu.Unlock()
		a.cancelWork(err)
	}
	return err
}

// leaseError is nil until the service has said that the lease is lost.
func (a *Attempt) leaseError() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.lost
}

// keepAlive renews the lease until stop is called. It outlives ctx, because
// cancelled work may take long to end. Short work costs it no goroutine.
func (a *Attempt) keepAlive(ctx context.Context, lease time.Duration, sent time.Time) (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	period := lease / 3
	timer := time.AfterFunc(period-time.Since(sent), func() {
		for !a.client.closed.Load() {
			sent := time.Now()
			if errors.Is(a.extend(ctx, nil, 0), ErrLeaseLost) || !sleep(ctx, period-time.Since(sent)) {
				return
			}
		}
	})
	return func() {
		timer.Stop()
		cancel()
	}
}
