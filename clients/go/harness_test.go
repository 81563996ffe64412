package onceward_test

import (
	"bufio"
	"context"
	"errors"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"google.golang.org/grpc"

	"onceward.invalid/onceward"
	pb "onceward.invalid/onceward/oncewardpb"
)

const (
	stateCompleted = pb.KeyState_KEY_STATE_COMPLETED
	stateFailed    = pb.KeyState_KEY_STATE_FAILED
	stateReleased  = pb.KeyState_KEY_STATE_RELEASED
	stateInDoubt   = pb.KeyState_KEY_STATE_IN_DOUBT
)

// serve starts the real server on a new database, and gives its host:port.
func serve(t *testing.T, flags ...string) string {
	t.Helper()
	binary := os.Getenv("ONCEWARD_BIN")
	if binary == "" {
		t.Fatal("set ONCEWARD_BIN to the server's binary")
	}
	server := exec.Command(binary, append([]string{
		"serve", "--listen=127.0.0.1:0", "--metrics-listen=127.0.0.1:0", "--log-level=error",
		"--database-url=sqlite://" + filepath.Join(t.TempDir(), "keys.db"),
	}, flags...)...)
	server.Stderr = t.Output()
	stdout := must(server.StdoutPipe())
	noError(t, server.Start())
	t.Cleanup(func() {
		_ = server.Process.Kill()
		_ = server.Wait()
	})
	line, err := bufio.NewReader(stdout).ReadString('\n')
	noError(t, err)
	return regexp.MustCompile(`127\.0\.0\.1:\d+`).FindString(line)
}

// connect makes a client, of a new server unless cfg names one.
func connect(t *testing.T, cfg onceward.Config) *onceward.Client {
	t.Helper()
	if cfg.URL == "" {
		cfg.URL = serve(t)
	}
	cfg.Logger = slog.New(slog.DiscardHandler)
	client := must(onceward.NewClient(cfg))
	t.Cleanup(func() {
		ctx, cancel := context.WithCancel(context.Background())
		cancel()
		_ = client.Shutdown(ctx)
	})
	return client
}

// intercepting lets a test watch, hold or drop the client's RPCs.
func intercepting(around func(ctx context.Context, request any, send func() error) error) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			return around(ctx, request, func() error { return invoke(ctx, method, request, reply, conn, opts...) })
		})}
}

func returning[T any](key string, value T) onceward.Job[T] {
	return onceward.Job[T]{Operation: "o", Key: key, Work: func(context.Context, *onceward.Attempt) (T, error) { return value, nil }}
}

func lookUp(t *testing.T, client *onceward.Client, tenant, operation, key string) *pb.KeyRecord {
	t.Helper()
	id := &pb.KeyId{Namespace: client.Namespace(), Tenant: tenant, Operation: operation, Key: key}
	reply, err := client.RPC().Lookup(t.Context(), &pb.LookupRequest{Id: id})
	noError(t, err)
	return reply.Record
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func isError(t *testing.T, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("got error %v, want %v", got, want)
	}
}

func noError(t *testing.T, err error) {
	t.Helper()
	isError(t, err, nil)
}

func panicOf(f func()) (value any) {
	defer func() { value = recover() }()
	f()
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
