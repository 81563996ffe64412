package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"onceward.invalid/onceward"
	pb "onceward.invalid/onceward/oncewardpb"
)

// shop is a guarded gRPC service. It borrows Begin and Lookup for their messages.
type shop struct {
	pb.UnimplementedIdempotencyServiceServer
	once   *onceward.Client
	stub   pb.IdempotencyServiceClient
	handle func(context.Context) error
	runs   atomic.Uint32
}

func (s *shop) Begin(ctx context.Context, request *pb.BeginRequest) (*pb.BeginResponse, error) {
	run := s.runs.Add(1)
	if err := s.handle(ctx); err != nil {
		return nil, err
	}
	return receipt(run, request.JsonPayload), nil
}

func (s *shop) Lookup(context.Context, *pb.LookupRequest) (*pb.LookupResponse, error) {
	return &pb.LookupResponse{}, nil
}

func receipt(run uint32, echo string) *pb.BeginResponse {
	return &pb.BeginResponse{Outcome: &pb.BeginResponse_Acquired{Acquired: &pb.Acquired{AttemptNumber: run, AttemptId: echo}}}
}

func succeed(context.Context) error { return nil }

func openShop(t *testing.T, once *onceward.Client, opts onceward.GRPCOptions, handle func(context.Context) error) *shop {
	opts.Tenant = func(ctx context.Context) string {
		return strings.Join(metadata.ValueFromIncomingContext(ctx, "user"), "")
	}
	s := &shop{once: once, handle: handle}
	server := grpc.NewServer(grpc.UnaryInterceptor(once.UnaryServerInterceptor(opts)))
	pb.RegisterIdempotencyServiceServer(server, s)
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	conn := must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	t.Cleanup(func() { _ = conn.Close() })
	s.stub = pb.NewIdempotencyServiceClient(conn)
	return s
}

func keyed(ctx context.Context, user, key string) context.Context {
	return metadata.AppendToOutgoingContext(ctx, "user", user, "idempotency-key", key)
}

func (s *shop) order(ctx context.Context, key string) (*pb.BeginResponse, error) {
	return s.stub.Begin(keyed(ctx, "ann", key), &pb.BeginRequest{})
}

func (s *shop) state(t *testing.T, key string) pb.KeyState {
	return lookUp(t, s.once, "ann", "grpc", key).GetState()
}

// refusalOf gives the code and the reason of a call's error.
func refusalOf(_ any, err error) string {
	st := status.Convert(err)
	for _, detail := range st.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return fmt.Sprint(st.Code(), " ", info.Reason)
		}
	}
	return st.Code().String()
}

func TestInterceptorReplaysTheSameRequestOfTheSameTenant(t *testing.T) {
	s := openShop(t, connect(t, onceward.Config{}), onceward.GRPCOptions{}, succeed)
	request := &pb.BeginRequest{Labels: map[string]string{}}
	for i := range 20 {
		request.Labels[fmt.Sprint(i)] = "in any order"
	}
	ann := keyed(t.Context(), "ann", "k")
	for _, replayed := range []string{"[]", "[true]", "[true]"} {
		var header metadata.MD
		equal(t, proto.Equal(must(s.stub.Begin(ann, request, grpc.Header(&header))), receipt(1, "")), true)
		equal(t, fmt.Sprint(header["idempotent-replayed"]), replayed)
	}
	equal(t, refusalOf(s.order(t.Context(), "k")), "InvalidArgument CONFLICT")
	must(s.stub.Begin(keyed(t.Context(), "bob", "k"), request))
	must(s.stub.Begin(t.Context(), request))
	must(s.stub.Begin(t.Context(), request))
	equal(t, s.runs.Load(), 4)

	must(s.order(t.Context(), "empty"))
	equal(t, refusalOf(s.stub.Lookup(keyed(t.Context(), "ann", "empty"), &pb.LookupRequest{})), "InvalidArgument CONFLICT")
}

func TestInterceptorJudgesErrors(t *testing.T) {
	once := connect(t, onceward.Config{})
	detailed := must(status.New(codes.NotFound, "no such car").WithDetails(&errdetails.ErrorInfo{Reason: "CAR"})).Err()
	_, rejected := onceward.Run(t.Context(), once, returning("", 0))
	_, inner := onceward.Run(t.Context(), once, onceward.Job[int]{
		Operation: "inner", Key: "k",
		Work: func(context.Context, *onceward.Attempt) (int, error) {
			return 0, onceward.Retryable(errors.New("refused"))
		},
	})
	for i, c := range []struct {
		err           error
		state         pb.KeyState
		first, second string
		runs          uint32
	}{
		{detailed, stateFailed, "NotFound CAR", "NotFound CAR", 1},
		{onceward.Permanent("declined", nil), stateFailed, "FailedPrecondition", "FailedPrecondition", 1},
		{status.Error(codes.Aborted, ""), stateReleased, "Aborted", "Aborted", 2},
		{onceward.Retryable(detailed), stateReleased, "NotFound CAR", "NotFound CAR", 2},
		{onceward.Retryable(errors.New("refused")), stateReleased, "Unavailable", "Unavailable", 2},
		{status.Error(codes.Unavailable, ""), stateInDoubt, "Unavailable", "Internal OUTCOME_UNKNOWN", 1},
		{inner, stateInDoubt, "Unavailable", "Internal OUTCOME_UNKNOWN", 1},
		{onceward.Retryable(inner), stateReleased, "Unavailable", "Unavailable", 2},
		{errors.New("timed out"), stateInDoubt, "Unknown", "Internal OUTCOME_UNKNOWN", 1},
		{rejected, stateInDoubt, "Unknown", "Internal OUTCOME_UNKNOWN", 1},
	} {
		key := fmt.Sprint(i)
		t.Run(key, func(t *testing.T) {
			s := openShop(t, once, onceward.GRPCOptions{}, func(context.Context) error { return c.err })
			equal(t, refusalOf(s.order(t.Context(), key)), c.first)
			equal(t, s.state(t, key), c.state)
			equal(t, refusalOf(s.order(t.Context(), key)), c.second)
			equal(t, s.runs.Load(), c.runs)
		})
	}
}

func TestInterceptorOutlivesItsCaller(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	proceed := make(chan struct{})
	s := openShop(t, connect(t, onceward.Config{}), onceward.GRPCOptions{}, func(ctx context.Context) error {
		cancel()
		<-proceed
		return ctx.Err()
	})
	equal(t, refusalOf(s.order(ctx, "k")), "Canceled")
	equal(t, refusalOf(s.order(t.Context(), "k")), "Aborted IN_PROGRESS")
	close(proceed)
	eventually(t, "the key is completed", func() bool { return s.state(t, "k") == stateCompleted })
	equal(t, must(s.order(t.Context(), "k")).GetAcquired().AttemptNumber, 1)
}

func TestInterceptorRecovers(t *testing.T) {
	s := openShop(t, connect(t, onceward.Config{}), onceward.GRPCOptions{
		Recover: func(ctx context.Context, _ any) (any, bool, error) {
			switch onceward.AttemptFrom(ctx).Number {
			case 2:
				return nil, false, status.Error(codes.NotFound, "no such table")
			case 3:
				return nil, false, nil
			default:
				return receipt(0, "found"), true, nil
			}
		},
	}, func(context.Context) error { return errors.New("timed out") })
	for _, want := range []string{"Unknown", "NotFound", "Unknown"} {
		equal(t, refusalOf(s.order(t.Context(), "k")), want)
		equal(t, s.state(t, "k"), stateInDoubt)
	}
	for range 2 {
		equal(t, must(s.order(t.Context(), "k")).GetAcquired().AttemptId, "found")
	}
	equal(t, s.runs.Load(), 2)
}

func TestInterceptorRefusals(t *testing.T) {
	once := connect(t, onceward.Config{})
	s := openShop(t, once, onceward.GRPCOptions{RequireKey: true, Methods: []string{pb.IdempotencyService_Begin_FullMethodName}}, succeed)
	must(s.stub.Lookup(t.Context(), &pb.LookupRequest{}))
	equal(t, refusalOf(s.stub.Begin(t.Context(), &pb.BeginRequest{})), "InvalidArgument KEY_MISSING")
	equal(t, refusalOf(s.order(t.Context(), "a,b")), "InvalidArgument KEY_INVALID")
	equal(t, refusalOf(s.stub.Begin(keyed(t.Context(), "", "k"), &pb.BeginRequest{})), "InvalidArgument TENANT_INVALID")

	large := &pb.BeginRequest{JsonPayload: strings.Repeat("x", 1<<20)}
	must(s.stub.Begin(keyed(t.Context(), "ann", "large"), large))
	equal(t, refusalOf(s.stub.Begin(keyed(t.Context(), "ann", "large"), large)), "Internal RESULT_OMITTED")

	noError(t, once.Close())
	equal(t, refusalOf(s.order(t.Context(), "k")), "Unavailable UNAVAILABLE")
	equal(t, s.runs.Load(), 1)

	misspelt := onceward.GRPCOptions{SharedTenant: true, Methods: []string{"Begin"}}
	equal(t, panicOf(func() { once.UnaryServerInterceptor(misspelt) }) != nil, true)
}
