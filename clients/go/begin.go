package onceward

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"time"
	"unicode/utf8"

	"github.com/google/uuid"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "onceward.invalid/onceward/oncewardpb"
)

const maxWaitPerCall = 60 * time.Second

// NoWait, as [Policy.Wait], answers [ErrInProgress] at once.
const NoWait time.Duration = -1

// Policy says how a key is held. Its zero value is the default.
type Policy struct {
	// Lease is how long a crashed attempt holds the key before it is in doubt.
	// It is renewed while the work runs. The service's default is 30 s.
	Lease time.Duration
	// Retention is how long a result is replayed. The service's default is 24 h.
	Retention time.Duration
	// Wait is how long to wait for a key in progress. The default is 10 s for
	// [Run], and [NoWait] for the middleware and the interceptor.
	Wait time.Duration
	// Rerun declares the work safe to repeat: a key in doubt runs it again, and
	// an unclassified error leaves no doubt.
	Rerun bool
	// Labels help whoever must settle the key. They join host and trace_id.
	Labels map[string]string
}

func (c *Client) beginRequest(ctx context.Context, t *task) (*pb.BeginRequest, error) {
	labels := map[string]string{"host": c.host}
	if span := trace.SpanContextFromContext(ctx); span.IsValid() {
		labels["trace_id"] = span.TraceID().String()
	}
	maps.Copy(labels, t.policy.Labels)

	// One string that protobuf refuses would fail the whole shared Batch.
	valid := true
	for _, text := range [...]string{c.namespace, t.tenant, t.operation, t.key, t.fingerprint, t.jsonPayload} {
		valid = valid && utf8.ValidString(text)
	}
	for name, value := range labels {
		valid = valid && utf8.ValidString(name) && utf8.ValidString(value)
	}
	if !valid {
		return nil, invalid("the namespace, tenant, operation, key, fingerprint, payload and labels must be valid UTF-8")
	}
	return &pb.BeginRequest{
		Id:          &pb.KeyId{Namespace: c.namespace, Tenant: t.tenant, Operation: t.operation, Key: t.key},
		Fingerprint: t.fingerprint,
		JsonPayload: t.jsonPayload,
		AttemptId:   uuid.NewString(),
		Lease:       unsetIfZero(t.policy.Lease),
		Retention:   unsetIfZero(t.policy.Retention),
		TakeOver:    t.policy.Rerun || t.recover != nil,
		Labels:      labels,
	}, nil
}

func unsetIfZero(d time.Duration) *durationpb.Duration {
	if d == 0 {
		return nil
	}
	return durationpb.New(d)
}

// begin asks for the key, and waits while it is in progress. A lease counts from sent.
func (c *Client) begin(ctx context.Context, request *pb.BeginRequest, wait time.Duration) (reply *pb.BeginResponse, sent time.Time, err error) {
	var last *pendingCall
	send := func(request *pb.BeginRequest) (err error) {
		sent = time.Now()
		last = c.calls.submit(ctx, &pb.BatchCall{Call: &pb.BatchCall_Begin{Begin: request}})
		reply, err = last.wait()
		return err
	}
	for waitEnd := time.Now().Add(wait); ; {
		// Without wait first, so that the usual call can share a Batch.
		err = c.resend(ctx, c.retryTime, func() error { return send(request) })
		left := time.Until(waitEnd)
		if reply.GetInProgress() == nil || left <= 0 {
			break
		}
		waiting := proto.CloneOf(request)
		waiting.Wait = durationpb.New(min(left, maxWaitPerCall))
		err = send(waiting)
		if reply.GetInProgress() == nil && !errors.Is(err, ErrUnavailable) {
			break
		}
		// A replica that is draining answers early, or not at all.
		sleep(ctx, min(firstBackoff, time.Until(waitEnd)))
	}

	switch CodeOf(err) {
	case ErrRejected:
	case ErrLeaseLost: // Somebody ended the attempt between two sends, so no work has begun.
		ended, _ := errors.AsType[*Error](err)
		err = &Error{Code: ErrRejected, Reason: ended.Reason, Message: ended.Message}
	default:
		if err != nil { // The key may have been acquired although no reply came.
			c.writeLater(request.Id, notStarted.call(request.Id, request.AttemptId), last)
			err = cmp.Or(ctx.Err(), err)
		}
	}
	return reply, sent, err
}

// refusal explains an outcome that is neither acquired nor a replay.
func refusal(reply *pb.BeginResponse) error {
	switch outcome := reply.GetOutcome().(type) {
	case *pb.BeginResponse_Conflict:
		return &Error{Code: ErrConflict, Message: "the key belongs to a different request; use a new key"}
	case *pb.BeginResponse_InProgress:
		return &Error{
			Code:       ErrInProgress,
			Message:    "another attempt holds the key; ask again later",
			RetryAfter: outcome.InProgress.GetRetryAfter().AsDuration(),
		}
	case *pb.BeginResponse_InDoubt:
		return &Error{
			Code: ErrInDoubt,
			Message: "an earlier attempt may have had its effect; recover its result with Recover, " +
				"rerun work that is safe to repeat with Policy.Rerun, or have an operator resolve the key",
			Reason:        outcome.InDoubt.GetReason(),
			AttemptNumber: outcome.InDoubt.GetAttemptNumber(),
			Checkpoint:    outcome.InDoubt.GetCheckpoint(),
		}
	default:
		return &Error{Code: ErrRejected, Message: "the service gave an outcome that this client doesn't know; upgrade the client"}
	}
}
