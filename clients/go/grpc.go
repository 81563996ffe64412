package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "onceward.invalid/onceward/oncewardpb"
)

// GRPCOptions configures [Client.UnaryServerInterceptor]. Set either Tenant or
// SharedTenant.
type GRPCOptions struct {
	// Tenant names the authenticated caller, so that no other gets its response.
	// A keyed call for which it gives "" is refused.
	Tenant func(context.Context) string
	// SharedTenant declares that all callers share one set of keys.
	SharedTenant bool

	// Operation defaults to "grpc".
	Operation string
	// Methods are full names, such as "/shop.Orders/Create". The default is all.
	Methods []string
	// KeyMetadata defaults to idempotency-key.
	KeyMetadata string
	// RequireKey refuses a call without a key, which otherwise passes through.
	RequireKey bool
	// KeyOnly replays without comparing the requests.
	KeyOnly bool
	// Recover answers for a key in doubt, or reports nothing found to have the
	// handler run. See [Job.Recover] for what makes that safe. Only a response
	// or [Permanent] settles the key.
	Recover func(ctx context.Context, request any) (response any, found bool, err error)

	Policy Policy
}

// UnaryServerInterceptor runs a handler once for each idempotency-key in the
// metadata, and replays its response or status. Chain it after authentication.
// It panics unless opts makes a choice of tenant, or on a malformed method name.
func (c *Client) UnaryServerInterceptor(opts GRPCOptions) grpc.UnaryServerInterceptor {
	mustChooseTenant(opts.Tenant != nil, opts.SharedTenant)
	for _, method := range opts.Methods {
		if !strings.HasPrefix(method, "/") || strings.Count(method, "/") != 2 {
			panic(fmt.Sprintf("onceward: %q would match no call; write it as /package.Service/Method", method))
		}
	}
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		lines := metadata.ValueFromIncomingContext(ctx, cmp.Or(opts.KeyMetadata, "idempotency-key"))
		guarded := len(opts.Methods) == 0 || slices.Contains(opts.Methods, info.FullMethod)
		if !guarded || (len(lines) == 0 && !opts.RequireKey) {
			return handler(ctx, request)
		}
		// A caller that cancels or times out stops neither the handler nor the save.
		t := &task{operation: cmp.Or(opts.Operation, "grpc"), policy: opts.Policy, workContext: context.WithoutCancel(ctx)}
		if p := t.setKey(lines); p != nil {
			return nil, p.statusError()
		}
		if opts.Tenant != nil {
			if t.tenant = opts.Tenant(ctx); !validTenant(t.tenant) {
				return nil, tenantInvalid.statusError()
			}
		}
		if !opts.KeyOnly {
			encoded, err := marshalProto(request)
			if err != nil {
				return nil, status.Errorf(codes.Internal, "onceward: the request can't be compared: %v", err)
			}
			t.fingerprint = newDigest(info.FullMethod, string(encoded.Value)).String()
		}
		return c.handleOnce(ctx, t, request, handler, &opts)
	}
}

func (c *Client) handleOnce(ctx context.Context, t *task, request any, handler grpc.UnaryHandler, opts *GRPCOptions) (response any, err error) {
	t.work = func(ctx context.Context, _ *Attempt) (end ending) {
		response, err = handler(ctx, request)
		end, err = concludeCall(response, err)
		return end
	}
	if opts.Recover != nil {
		t.recover = func(ctx context.Context, _ *Attempt) (end ending, found bool) {
			if response, found, err = opts.Recover(ctx, request); !found && err == nil {
				return end, false
			}
			// A NOT_FOUND from its own look-up must not become the key's final answer.
			settles := err == nil || CodeOf(err) == ErrPermanent
			if end, err = concludeCall(response, err); !settles {
				end.verdict = inDoubt
			}
			return end, true
		}
	}

	replay, _, guardErr := c.guard(ctx, t)
	switch {
	case guardErr != nil:
		return nil, c.problemFor(ctx, guardErr).statusError()
	case replay != nil:
		_ = grpc.SetHeader(ctx, metadata.Pairs(replayedHeader, "true")) // Only a hint.
		return replayCall(replay)
	default:
		return response, err
	}
}

// concludeCall judges a handler's answer, and gives the error for its caller.
func concludeCall(response any, err error) (ending, error) {
	if err == nil {
		return ending{verdict: completed, response: storedProto(response)}, nil
	}
	code := CodeOf(err)
	st, isStatus := status.FromError(err)
	end := ending{verdict: verdictOf(st.Code())}
	switch code {
	case ErrPermanent:
		end.verdict, st = failed, status.New(codes.FailedPrecondition, asPermanent(err).Message)
		err = st.Err()
	case ErrRetryable:
		if end.verdict = unclassified; isOwnRetryable(err) {
			end.verdict = released
		}
		if e, ok := errors.AsType[*Error](err); ok && isStatus && e.cause != nil {
			st = status.Convert(e.cause)
		} else {
			st = status.New(codes.Unavailable, err.Error())
		}
		err = st.Err()
	}
	if end.reason = "gRPC " + st.Code().String(); end.verdict == failed {
		end.response = storedProto(st.Proto())
		end.response.StatusCode = int32(st.Code())
	}
	return end, err
}

// RESOURCE_EXHAUSTED and UNAVAILABLE stay unclassified: gRPC itself gives them
// to a handler for a downstream call that may have had its effect.
func verdictOf(code codes.Code) verdict {
	switch code {
	case codes.InvalidArgument, codes.NotFound, codes.AlreadyExists, codes.FailedPrecondition, codes.OutOfRange:
		return failed
	case codes.Unauthenticated, codes.PermissionDenied, codes.Aborted:
		return released
	default:
		return unclassified
	}
}

// marshalProto is deterministic, so that the order of a map doesn't count.
func marshalProto(value any) (*anypb.Any, error) {
	message, ok := value.(protoadapt.MessageV1)
	if !ok {
		return nil, fmt.Errorf("%T is not a protobuf message", value)
	}
	wrapped := &anypb.Any{}
	return wrapped, anypb.MarshalFrom(wrapped, protoadapt.MessageV2Of(message), proto.MarshalOptions{Deterministic: true})
}

// storedProto stores an Any, because an interceptor isn't told a method's response type.
func storedProto(value any) *pb.StoredResponse {
	wrapped, err := marshalProto(value)
	if err != nil {
		return storedBody(nil, err)
	}
	return storedBody(proto.Marshal(wrapped))
}

func replayCall(replay *pb.Replay) (any, error) {
	var wrapped anypb.Any
	var message proto.Message
	if proto.Unmarshal(replay.GetResponse().GetBody(), &wrapped) == nil {
		// An operator may have stored anything, or nothing.
		if decoded, err := wrapped.UnmarshalNew(); err == nil {
			message = decoded
		}
	}
	if replay.State == pb.KeyState_KEY_STATE_COMPLETED {
		if message == nil {
			return nil, resultOmitted.statusError()
		}
		return message, nil
	}
	if st, ok := message.(*statuspb.Status); ok && st.Code != int32(codes.OK) {
		return nil, status.ErrorProto(st)
	}
	return nil, status.Error(codes.FailedPrecondition, replay.Reason)
}

func (p problem) statusError() error {
	details := []protoadapt.MessageV1{&errdetails.ErrorInfo{Domain: "onceward", Reason: strings.ToUpper(strings.ReplaceAll(p.name, "-", "_"))}}
	if p.retryAfter > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(p.retryAfter)})
	}
	st, err := status.New(p.code, p.title+". "+p.detail).WithDetails(details...)
	if err != nil {
		return err
	}
	return st.Err()
}
