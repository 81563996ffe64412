package onceward

import (
	"context"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "onceward.invalid/onceward/oncewardpb"
)

const (
	maxBatchCalls = 500
	maxBatchBytes = 3 << 20
	// Few enough that calls gather, and enough that one stalled replica doesn't stop them all.
	maxSenders = 4
)

// batcher sends a call at once if a sender is free. Otherwise the call leaves
// with all the others that are queued when one becomes free. Every queued call
// has a goroutine waiting for it, and that bounds the queue.
type batcher struct {
	rpc pb.IdempotencyServiceClient

	mu      sync.Mutex
	queue   []*pendingCall
	senders int
}

type pendingCall struct {
	ctx   context.Context
	call  *pb.BatchCall
	size  int
	done  chan struct{}     // closed once begun and err are set
	begun *pb.BeginResponse // the only kind of reply that the client reads
	err   error
}

func (p *pendingCall) settle(begun *pb.BeginResponse, err error) {
	p.begun, p.err = begun, err
	close(p.done)
}

func (p *pendingCall) wait() (*pb.BeginResponse, error) {
	select {
	case <-p.done:
		return p.begun, p.err
	case <-p.ctx.Done():
		return nil, p.ctx.Err()
	}
}

func (b *batcher) write(ctx context.Context, call *pb.BatchCall) error {
	_, err := b.submit(ctx, call).wait()
	return err
}

// submit starts a call. If ctx ends, a queued call is dropped, but one under
// way runs on unless it waits, so that what follows it can't overtake it.
func (b *batcher) submit(ctx context.Context, call *pb.BatchCall) *pendingCall {
	p := &pendingCall{ctx: ctx, call: call, size: proto.Size(call), done: make(chan struct{})}
	if call.GetBegin().GetWait() != nil {
		go b.sendAlone(p)
		return p
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queue = append(b.queue, p)
	if b.senders < maxSenders {
		b.senders++
		go b.drain()
	}
	return p
}

func (b *batcher) drain() {
	for {
		switch batch := b.take(); len(batch) {
		case 0:
			return
		case 1:
			b.sendAlone(batch[0])
		default:
			b.sendTogether(batch)
		}
	}
}

// take removes the next batch from the queue. An empty one retires the sender.
func (b *batcher) take() []*pendingCall {
	b.mu.Lock()
	defer b.mu.Unlock()
	batch := make([]*pendingCall, 0, min(len(b.queue), maxBatchCalls))
	for size := 0; len(b.queue) > 0 && len(batch) < maxBatchCalls; {
		p := b.queue[0]
		if err := p.ctx.Err(); err != nil {
			p.settle(nil, err)
		} else if size += p.size; size > maxBatchBytes && len(batch) > 0 {
			break
		} else {
			batch = append(batch, p)
		}
		b.queue[0] = nil
		b.queue = b.queue[1:]
	}
	if len(batch) == 0 {
		b.senders--
	}
	return batch
}

func (b *batcher) sendTogether(batch []*pendingCall) {
	request := &pb.BatchRequest{Calls: make([]*pb.BatchCall, len(batch))}
	for i, p := range batch {
		request.Calls[i] = p.call
	}
	ctx, cancel := context.WithTimeout(context.Background(), rpcTimeout)
	defer cancel()
	reply, err := b.rpc.Batch(ctx, request)
	if err = fromStatus(err); err == nil && len(reply.Results) != len(batch) {
		err = serviceError(codes.Internal, "", "a Batch reply has the wrong number of results")
	}
	for i, p := range batch {
		if err != nil {
			p.settle(nil, err)
		} else if failure := reply.Results[i].GetError(); failure == nil {
			p.settle(reply.Results[i].GetBegin(), nil)
		} else if failure.Reason == "REPLY_TOO_LARGE" {
			go b.sendAlone(p)
		} else {
			p.settle(nil, serviceError(codes.Code(failure.Code), failure.Reason, failure.Message))
		}
	}
}

func (b *batcher) sendAlone(p *pendingCall) {
	wait := p.call.GetBegin().GetWait().AsDuration()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(p.ctx), rpcTimeout+wait)
	defer cancel()
	if wait > 0 {
		defer context.AfterFunc(p.ctx, cancel)()
	}
	var begun *pb.BeginResponse
	var err error
	switch call := p.call.Call.(type) {
	case *pb.BatchCall_Begin:
		begun, err = b.rpc.Begin(ctx, call.Begin)
	case *pb.BatchCall_Extend:
		_, err = b.rpc.Extend(ctx, call.Extend)
	case *pb.BatchCall_Complete:
		_, err = b.rpc.Complete(ctx, call.Complete)
	case *pb.BatchCall_Fail:
		_, err = b.rpc.Fail(ctx, call.Fail)
	}
	p.settle(begun, fromStatus(err))
}
