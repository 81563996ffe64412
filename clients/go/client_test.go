package onceward_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"
	"google.golang.org/grpc/status"

	"onceward.invalid/onceward"
	pb "onceward.invalid/onceward/oncewardpb"
)

func TestBadConfigIsRefusedWithoutItsSecrets(t *testing.T) {
	for _, cfg := range []onceward.Config{
		{URL: "localhost"},
		{URL: "grpcs://localhost:1"},
		{URL: "http://localhost:1/secret"},
		{URL: "https://me:secret@localhost:1"},
		{URL: "localhost:1", TLS: &tls.Config{}},
		{URL: "localhost:1", Token: "secret\r\nx: y"},
		{URL: "localhost:1", RetryTime: -1},
	} {
		if _, err := onceward.NewClient(cfg); err == nil || strings.Contains(err.Error(), "secret") {
			t.Errorf("%+v gave %v", cfg, err)
		}
	}
}

// certify makes a certificate for loopback, signed by ca or else by itself, and writes it as PEM.
func certify(t *testing.T, name string, ca *tls.Certificate) (cert tls.Certificate, certFile, keyFile string) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	noError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IsCA: ca == nil, BasicConstraintsValid: true,
	}
	if ca == nil {
		ca = &tls.Certificate{Leaf: template, PrivateKey: private}
	}
	write := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), name+".pem")
		noError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	certFile = write("CERTIFICATE", must(x509.CreateCertificate(rand.Reader, template, ca.Leaf, public, ca.PrivateKey)))
	keyFile = write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(private)))
	return must(tls.LoadX509KeyPair(certFile, keyFile)), certFile, keyFile
}

func TestMutualTLSAndToken(t *testing.T) {
	ca, caFile, _ := certify(t, "ca", nil)
	_, certFile, keyFile := certify(t, "server", &ca)
	identity, _, _ := certify(t, "client", &ca)
	roots := x509.NewCertPool()
	roots.AddCert(ca.Leaf)
	authFile := filepath.Join(t.TempDir(), "auth.toml")
	token := string(must(exec.Command(os.Getenv("ONCEWARD_BIN"), "token", "create", "--auth-file", authFile, "--name=n", "--namespace=shop").Output()))
	url := "https://" + serve(t, "--tls-cert", certFile, "--tls-key", keyFile, "--tls-client-ca", caFile, "--auth-file", authFile)

	run := func(token string, retryTime time.Duration, tlsConfig *tls.Config) error {
		client := connect(t, onceward.Config{URL: url, Namespace: "shop", Token: token, TLS: tlsConfig, RetryTime: retryTime})
		_, err := onceward.Run(t.Context(), client, returning("k", 1))
		return err
	}
	mutual := &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{identity}}
	noError(t, run(token, 0, mutual))
	isError(t, run("wrong", 0, mutual), onceward.ErrRejected)
	isError(t, run(token, 1, &tls.Config{RootCAs: roots}), onceward.ErrUnavailable)
	isError(t, run(token, 1, &tls.Config{Certificates: mutual.Certificates}), onceward.ErrUnavailable)
}

func TestBalancesOverAllAddressesOfAName(t *testing.T) {
	names := manual.NewBuilderWithScheme("dns")
	names.InitialState(resolver.State{Addresses: []resolver.Address{{Addr: serve(t)}, {Addr: serve(t)}}})
	client := connect(t, onceward.Config{URL: "localhost:1", DialOptions: []grpc.DialOption{grpc.WithResolvers(names)}})
	reached := map[string]bool{}
	eventually(t, "both servers have answered", func() bool {
		var server peer.Peer
		must(client.RPC().Lookup(t.Context(), &pb.LookupRequest{Id: &pb.KeyId{Operation: "o", Key: "k"}}, grpc.Peer(&server)))
		reached[server.Addr.String()] = true
		return len(reached) == 2
	})
}

func TestTraceIsPassedOnButOtherMetadataIsNot(t *testing.T) {
	sent := make(chan metadata.MD, 100)
	client := connect(t, onceward.Config{DialOptions: intercepting(func(ctx context.Context, _ any, send func() error) error {
		md, _ := metadata.FromOutgoingContext(ctx)
		sent <- md
		return send()
	})})
	span := trace.NewSpanContext(trace.SpanContextConfig{
		TraceID: trace.TraceID{15: 1}, SpanID: trace.SpanID{7: 2}, TraceState: must(trace.ParseTraceState("a=b")),
	})
	ctx := metadata.AppendToOutgoingContext(trace.ContextWithSpanContext(t.Context(), span), "authorization", "for another service")
	job := returning("k", 1)
	job.Policy.Labels = map[string]string{"host": "mine"}
	must(onceward.Run(ctx, client, job))

	for range 2 {
		md := <-sent
		equal(t, len(md), 2)
		equal(t, md["traceparent"][0], "00-00000000000000000000000000000001-0000000000000002-00")
		equal(t, md["tracestate"][0], "a=b")
	}
	labels := lookUp(t, client, "", "o", "k").Labels
	equal(t, labels["trace_id"], span.TraceID().String())
	equal(t, labels["host"], "mine")
}

func TestReleaseDoesNotOvertakeACancelledBegin(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	proceed := make(chan struct{})
	client := connect(t, onceward.Config{DialOptions: intercepting(func(_ context.Context, request any, send func() error) error {
		if _, ok := request.(*pb.BeginRequest); ok {
			cancel()
			<-proceed
		}
		return send()
	})})
	_, err := onceward.Run(ctx, client, returning("k", 1))
	isError(t, err, context.Canceled)
	// These round trips give an early Fail its chance to arrive.
	for range 10 {
		equal(t, lookUp(t, client, "", "o", "k"), nil)
	}
	close(proceed)
	eventually(t, "the key is released", func() bool { return lookUp(t, client, "", "o", "k").GetState() == stateReleased })
}

func TestCloseWaitsForWorkAndItsWrite(t *testing.T) {
	url := serve(t)
	var broken atomic.Bool
	client := connect(t, onceward.Config{URL: url, DialOptions: intercepting(func(_ context.Context, request any, send func() error) error {
		if _, ok := request.(*pb.CompleteRequest); ok && broken.Load() {
			return status.Error(codes.Unavailable, "dropped")
		}
		return send()
	})})
	ctx, cancel := context.WithCancel(t.Context())
	closed := make(chan error)
	result := must(onceward.Run(ctx, client, onceward.Job[int]{Operation: "o", Key: "k", Work: func(context.Context, *onceward.Attempt) (int, error) {
		go func() { closed <- client.Shutdown(t.Context()) }()
		eventually(t, "new work is refused", func() bool {
			_, err := onceward.Run(ctx, client, returning("other", 1))
			return onceward.CodeOf(err) == onceward.ErrUnavailable
		})
		broken.Store(true)
		cancel()
		return 7, nil
	}}))
	equal(t, result, onceward.Result[int]{Value: 7})
	broken.Store(false)
	noError(t, <-closed)
	equal(t, lookUp(t, connect(t, onceward.Config{URL: url}), "", "o", "k").GetState(), stateCompleted)
}

func TestReleasesInAnOutageDoNotCrowdOutAResult(t *testing.T) {
	var broken atomic.Bool
	client := connect(t, onceward.Config{RetryTime: 1, DialOptions: intercepting(func(_ context.Context, _ any, send func() error) error {
		if broken.Load() {
			return status.Error(codes.Unavailable, "dropped")
		}
		return send()
	})})
	result := must(onceward.Run(t.Context(), client, onceward.Job[int]{Operation: "o", Key: "k", Work: func(context.Context, *onceward.Attempt) (int, error) {
		broken.Store(true)
		for range 10_000 {
			_, err := onceward.Run(t.Context(), client, returning("other", 1))
			isError(t, err, onceward.ErrUnavailable)
		}
		return 7, nil
	}}))
	equal(t, result.Recorded, false)
	broken.Store(false)
	eventually(t, "the result is recorded", func() bool { return lookUp(t, client, "", "o", "k").GetState() == stateCompleted })
}
