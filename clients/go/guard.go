package onceward

import (
	"context"
	"errors"
	"time"

	pb "onceward.invalid/onceward/oncewardpb"
)

const minLease = 100 * time.Millisecond

// task is what Run, the middleware and the interceptor each reduce a call to.
type task struct {
	tenant, operation, key   string
	fingerprint, jsonPayload string
	policy                   Policy
	// workContext is the parent of the context that work and recover get.
	workContext context.Context
	work        func(context.Context, *Attempt) ending
	recover     func(context.Context, *Attempt) (end ending, found bool) // optional
}

// guard takes a task from Begin to Complete or Fail. With neither a replay nor
// an error, work or recover has run, and what it gave stands.
func (c *Client) guard(ctx context.Context, t *task) (replay *pb.Replay, recorded bool, err error) {
	if err := ctx.Err(); err != nil {
		return nil, false, err
	}
	request, err := c.beginRequest(ctx, t)
	if err != nil {
		return nil, false, err
	}
	if err := c.admit(); err != nil {
		return nil, false, err
	}
	defer c.unfinished.Done()

	reply, sent, err := c.begin(ctx, request, t.policy.Wait)
	if err != nil {
		return nil, false, err
	}
	if replay := reply.GetReplay(); replay != nil {
		return replay, true, nil
	}
	acquired := reply.GetAcquired()
	if acquired == nil {
		return nil, false, refusal(reply)
	}

	workCtx, cancelWork := context.WithCancelCause(t.workContext)
	defer cancelWork(nil)
	attempt := &Attempt{
		Number:       acquired.AttemptNumber,
		FencingToken: acquired.FencingToken,
		client:       c,
		key:          request.Id,
		id:           request.AttemptId,
		cancelWork:   cancelWork,
		checkpoint:   acquired.Checkpoint,
	}
	lease := max(acquired.Lease.AsDuration(), minLease) // What is left after a slow reply may be nothing.
	defer attempt.keepAlive(ctx, lease, sent)()
	recorded, err = t.perform(context.WithValue(workCtx, attemptKey{}, attempt), attempt, acquired.Recovering)
	return nil, recorded, err
}

// perform runs recover and the work, and reports how they ended, even by a panic.
func (t *task) perform(ctx context.Context, attempt *Attempt, recovering bool) (recorded bool, err error) {
	end := ending{verdict: inDoubt, reason: "panic"}
	doubtCleared := t.policy.Rerun
	defer func() {
		if end.verdict == unclassified && t.policy.Rerun {
			end.verdict = released
		}
		end.doubtCleared = doubtCleared
		var lost error
		if recorded, lost = attempt.finish(t.workContext, end); lost != nil {
			err = lost
		}
	}()

	if recovering && t.recover != nil {
		if recovered, found := t.recover(ctx, attempt); found {
			if end = recovered; !end.verdict.final() {
				end.verdict = inDoubt
			}
			return
		}
		doubtCleared = true
	}
	if err = ctx.Err(); err != nil {
		end, doubtCleared = notStarted, false
		return
	}
	end.verdict = unclassified
	end = t.work(ctx, attempt)
	return
}

// finish sends the ending, and fails only if the lease is lost. The end of ctx
// doesn't stop the write, but moves any resending to the background.
func (a *Attempt) finish(ctx context.Context, end ending) (recorded bool, lost error) {
	// Read first: a renewal that arrives after the write is refused as well.
	lost = a.leaseError()
	c, write, detached := a.client, end.call(a.key, a.id), context.WithoutCancel(ctx)
	err := c.resend(ctx, c.retryTime, func() error { return c.calls.write(detached, write) })
	switch {
	case err == nil && end.verdict.final():
		return true, nil
	case errors.Is(err, ErrLeaseLost):
		return false, err
	case errors.Is(err, ErrUnavailable):
		c.writeLater(a.key, write, nil)
	case err != nil:
		c.logUnrecorded(a.key, err)
	}
	return err == nil, lost
}
