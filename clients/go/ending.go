package onceward

import (
	"strings"

	pb "onceward.invalid/onceward/oncewardpb"
)

const (
	maxResponseBytes   = 1 << 20
	maxResponseHeaders = 1000
	maxReasonBytes     = 1024
)

type verdict int

const (
	unclassified verdict = iota // in doubt, or released under Rerun
	inDoubt
	released
	failed
	completed
)

func (v verdict) final() bool { return v == completed || v == failed }

// ending is what an attempt has to tell the service.
type ending struct {
	verdict      verdict
	response     *pb.StoredResponse // only if the verdict is final
	reason       string
	doubtCleared bool
}

// notStarted frees a new key, and returns one that was taken over to doubt.
var notStarted = ending{verdict: released, reason: "the work was not started"}

func (e ending) call(id *pb.KeyId, attemptID string) *pb.BatchCall {
	if e.verdict == completed {
		return &pb.BatchCall{Call: &pb.BatchCall_Complete{Complete: &pb.CompleteRequest{
			Id: id, AttemptId: attemptID, Response: fitted(e.response),
		}}}
	}
	fail := &pb.FailRequest{Id: id, AttemptId: attemptID, Kind: pb.FailureKind_FAILURE_KIND_IN_DOUBT, Reason: cutReason(e.reason)}
	switch e.verdict {
	case failed:
		fail.Kind, fail.Response = pb.FailureKind_FAILURE_KIND_PERMANENT, fitted(e.response)
	case released:
		fail.Kind, fail.DoubtCleared = pb.FailureKind_FAILURE_KIND_RETRYABLE, e.doubtCleared
	}
	return &pb.BatchCall{Call: &pb.BatchCall_Fail{Fail: fail}}
}

func storedBody(body []byte, err error) *pb.StoredResponse {
	if err != nil {
		return &pb.StoredResponse{BodyOmitted: true}
	}
	return &pb.StoredResponse{Body: body}
}

// fitted keeps only the status of a response that the service would refuse.
func fitted(response *pb.StoredResponse) *pb.StoredResponse {
	size := len(response.Body)
	for _, header := range response.Headers {
		size += len(header.Name) + len(header.Value)
	}
	if size > maxResponseBytes || len(response.Headers) > maxResponseHeaders {
		return &pb.StoredResponse{StatusCode: response.StatusCode, BodyOmitted: true}
	}
	return response
}

func cutReason(reason string) string {
	reason = strings.ToValidUTF8(reason, "\uFFFD")
	return strings.ToValidUTF8(reason[:min(len(reason), maxReasonBytes)], "")
}
