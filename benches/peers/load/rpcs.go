package main

import (
	"bytes"
	"encoding/json"
	"log"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/uuid"
	"google.golang.org/protobuf/types/known/durationpb"

	"load/pb"
)

func report(name string, times []time.Duration, took time.Duration) {
	slices.Sort(times)
	check(json.NewEncoder(os.Stdout).Encode(map[string]any{
		"case":             name,
		"calls_per_second": float64(len(times)) / took.Seconds(),
		"p50_ms":           times[len(times)/2].Seconds() * 1000,
		"p99_ms":           times[len(times)*99/100].Seconds() * 1000,
	}))
}

// each has the callers make count calls between them. A call says whether its answer was right.
func each(name string, count int, call func(index int) bool) {
	times := make([]time.Duration, count)
	var next atomic.Int64
	var running sync.WaitGroup
	started := time.Now()
	for range *callers {
		running.Go(func() {
			for index := int(next.Add(1) - 1); index < count; index = int(next.Add(1) - 1) {
				asked := time.Now()
				if !call(index) {
					log.Fatalf("%s got a wrong answer", name)
				}
				times[index] = time.Since(asked)
			}
		})
	}
	running.Wait()
	report(name, times, time.Since(started))
}

// timeEachRPC takes one set of keys through every RPC. Half are completed and half left in doubt.
func timeEachRPC() {
	half := 200 + 50**callers
	begins := make([]*pb.BeginRequest, 2*half)
	completes := make([]*pb.CompleteRequest, 2*half)
	versions := make([]string, 2*half)
	each("Begin", 2*half, func(i int) bool {
		begins[i] = freshBegin()
		completes[i] = completion(begins[i], call[pb.BeginResponse]("Begin", begins[i]))
		return true
	})
	each("Extend", 2*half, func(i int) bool {
		extend := &pb.ExtendRequest{Id: begins[i].Id, AttemptId: begins[i].AttemptId}
		return call[pb.ExtendResponse]("Extend", extend).Lease != nil
	})
	each("Complete", half, func(i int) bool {
		return call[pb.CompleteResponse]("Complete", completes[half+i]).ExpireTime != nil
	})
	each("Fail", half, func(i int) bool {
		fail := &pb.FailRequest{Id: begins[i].Id, AttemptId: begins[i].AttemptId, Kind: pb.FailureKind_FAILURE_KIND_IN_DOUBT}
		return call[pb.FailResponse]("Fail", fail).State == pb.KeyState_KEY_STATE_IN_DOUBT
	})
	each("Begin, replayed from the store", half, func(i int) bool {
		begins[half+i].AttemptId = uuid.NewString()
		return bytes.Equal(call[pb.BeginResponse]("Begin", begins[half+i]).GetReplay().GetResponse().GetBody(), body)
	})
	each("Lookup", 2*half, func(i int) bool {
		versions[i] = call[pb.LookupResponse]("Lookup", &pb.LookupRequest{Id: begins[i].Id}).Record.GetVersion()
		return versions[i] != ""
	})
	each("ListKeys, 100 in doubt", 200, func(int) bool {
		list := &pb.ListKeysRequest{Namespace: namespace, State: pb.KeyState_KEY_STATE_IN_DOUBT}
		return len(call[pb.ListKeysResponse]("ListKeys", list).Records) == 100
	})
	each("GetStats", 200, func(int) bool {
		stats := call[pb.GetStatsResponse]("GetStats", &pb.GetStatsRequest{}).Namespaces
		return len(stats) == 1 && stats[0].InDoubtCount == uint64(half)
	})
	each("Resolve", half, func(i int) bool {
		resolve := &pb.ResolveRequest{Id: begins[i].Id, Version: versions[i], State: pb.KeyState_KEY_STATE_RELEASED}
		return call[pb.ResolveResponse]("Resolve", resolve).Record.GetState() == resolve.State
	})
	each("Forget, of a released key", half, func(i int) bool {
		return call[pb.ForgetResponse]("Forget", &pb.ForgetRequest{Id: begins[i].Id}).ForgottenCount == 1
	})
	each("Batch of 100 Begins", 200, func(int) bool {
		calls := make([]*pb.BatchCall, 100)
		for i := range calls {
			calls[i] = &pb.BatchCall{Call: &pb.BatchCall_Begin{Begin: freshBegin()}}
		}
		results := call[pb.BatchResponse]("Batch", &pb.BatchRequest{Calls: calls}).Results
		return len(results) == len(calls) && results[len(calls)-1].GetBegin().GetAcquired() != nil
	})
}

// timeWaking times a waiting Begin's replay, from when the Complete that it waits for is sent.
func timeWaking() {
	waiting := dial(*other)
	times := make([]time.Duration, 100)
	started := time.Now()
	for i := range times {
		begin := freshBegin()
		complete := completion(begin, call[pb.BeginResponse]("Begin", begin))
		begin.AttemptId, begin.Wait = uuid.NewString(), durationpb.New(5*time.Second)
		woken := make(chan time.Time, 1)
		go func() {
			reply := new(pb.BeginResponse)
			check(waiting.Invoke(authorized, path("Begin"), begin, reply))
			if reply.GetReplay() == nil {
				log.Fatalf("a waiting Begin got %v", reply)
			}
			woken <- time.Now()
		}()
		// Random, so as not to fall into step with the poll.
		time.Sleep(10*time.Millisecond + rand.N(25*time.Millisecond))
		sent := time.Now()
		checkCompleted(call[pb.CompleteResponse]("Complete", complete))
		times[i] = (<-woken).Sub(sent)
	}
	report("wake", times, time.Since(started))
}
