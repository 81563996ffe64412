package main

import (
	"context"
	"log"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	"load/pb"
)

var (
	authorized = metadata.AppendToOutgoingContext(context.Background(),
		"authorization", "Bearer "+os.Getenv("ONCEWARD_TOKEN"))
	namespace = os.Getenv("ONCEWARD_NAMESPACE")
	channel   = sync.OnceValue(func() *grpc.ClientConn { return dial(*address) })
)

func dial(address string) *grpc.ClientConn {
	// Fixed windows spare the pings with which grpc-go would size them.
	return must(grpc.NewClient("passthrough:///"+address, grpc.WithNoProxy(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(4<<20), grpc.WithStaticConnWindowSize(4<<20)))
}

func path(method string) string {
	if slices.Contains([]string{"ListKeys", "Resolve", "Forget", "GetStats"}, method) {
		return "/onceward.v1.AdminService/" + method
	}
	return "/onceward.v1.IdempotencyService/" + method
}

func call[Reply any](method string, request any) *Reply {
	reply := new(Reply)
	if *asJSON {
		post(path(method), request.(proto.Message), any(reply).(proto.Message))
	} else {
		check(channel().Invoke(authorized, path(method), request, reply))
	}
	return reply
}

func freshBegin() *pb.BeginRequest {
	return &pb.BeginRequest{
		Id:          &pb.KeyId{Namespace: namespace, Operation: "bench", Key: uuid.NewString()},
		JsonPayload: `{"order":123,"amount":1999,"currency":"EUR"}`,
		AttemptId:   uuid.NewString(),
		Retention:   durationpb.New(time.Hour),
	}
}

// completion checks that the key was new, and returns the request that finishes it.
func completion(begin *pb.BeginRequest, reply *pb.BeginResponse) *pb.CompleteRequest {
	if got := reply.GetAcquired(); got.GetAttemptId() != begin.AttemptId || got.GetAttemptNumber() != 1 {
		log.Fatalf("a fresh key was not acquired as attempt 1: %v", reply)
	}
	return &pb.CompleteRequest{
		Id: begin.Id, AttemptId: begin.AttemptId, Response: &pb.StoredResponse{StatusCode: 201, Body: body},
	}
}

func checkCompleted(reply *pb.CompleteResponse) {
	if reply.GetExpireTime() == nil {
		log.Fatal("Complete failed, or gave no expire_time")
	}
}

func unaryLane() lane {
	return inStep(func(callers int) {
		if callers != 1 {
			log.Fatal("unary callers can't share lanes")
		}
		begin := freshBegin()
		complete := completion(begin, call[pb.BeginResponse]("Begin", begin))
		checkCompleted(call[pb.CompleteResponse]("Complete", complete))
	})
}

func batchLane() lane {
	send := func(calls []*pb.BatchCall) []*pb.BatchResult {
		results := call[pb.BatchResponse]("Batch", &pb.BatchRequest{Calls: calls}).Results
		if len(results) != len(calls) {
			log.Fatalf("%d calls got %d results", len(calls), len(results))
		}
		return results
	}
	return inStep(func(callers int) {
		calls := make([]*pb.BatchCall, callers)
		for i := range calls {
			calls[i] = &pb.BatchCall{Call: &pb.BatchCall_Begin{Begin: freshBegin()}}
		}
		for i, result := range send(calls) {
			complete := completion(calls[i].GetBegin(), result.GetBegin())
			calls[i] = &pb.BatchCall{Call: &pb.BatchCall_Complete{Complete: complete}}
		}
		for _, result := range send(calls) {
			checkCompleted(result.GetComplete())
		}
	})
}
