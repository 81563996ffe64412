package onceward

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/url"
	"os"
	"strings"
	"time"

	"go.opentelemetry.io/otel/propagation"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
)

// Config says how to reach the service. Its zero value works.
type Config struct {
	// URL is host:port or http://host:port for plain text, or https://host:port.
	// It defaults to $ONCEWARD_URL, then to http://127.0.0.1:50051.
	URL string
	// Token defaults to $ONCEWARD_TOKEN.
	Token string
	// Namespace defaults to $ONCEWARD_NAMESPACE, then to "default".
	Namespace string
	// TLS sets a custom CA or a client certificate for an https URL.
	TLS *tls.Config
	// RetryTime is how long a caller waits for a call that fails in transit to
	// be resent. It defaults to 10 s.
	RetryTime time.Duration
	// Logger hears of failures that no caller sees. It defaults to [slog.Default].
	Logger *slog.Logger
	// DialOptions are applied after the client's own.
	DialOptions []grpc.DialOption
}

func (cfg Config) dial() (*grpc.ClientConn, error) {
	address, secure, err := parseURL(cmp.Or(cfg.URL, os.Getenv("ONCEWARD_URL"), "http://127.0.0.1:50051"))
	if err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if secure {
		transport = credentials.NewTLS(cfg.TLS)
	} else if cfg.TLS != nil {
		return nil, errors.New("onceward: Config.TLS needs a URL that starts with https://")
	}
	token := strings.TrimSpace(cmp.Or(cfg.Token, os.Getenv("ONCEWARD_TOKEN")))
	if strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, errors.New("onceward: the token must be visible ASCII")
	}
	return grpc.NewClient("dns:///"+address, append([]grpc.DialOption{
		grpc.WithTransportCredentials(transport),
		grpc.WithChainUnaryInterceptor(addMetadata(token)),
		grpc.WithDisableServiceConfig(),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		// By default gRPC would stay away for up to two minutes after an outage.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: firstBackoff, Multiplier: 2, Jitter: 0.2, MaxDelay: maxBackoff},
			MinConnectTimeout: rpcTimeout,
		}),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: rpcTimeout}),
		// A fixed window saves the ping that would follow every reply to size it.
		grpc.WithStaticStreamWindowSize(4 << 20),
		grpc.WithStaticConnWindowSize(16 << 20),
	}, cfg.DialOptions...)...)
}

func parseURL(text string) (address string, secure bool, err error) {
	text = strings.TrimSpace(text)
	hasScheme := strings.Contains(text, "://")
	if !hasScheme {
		text = "http://" + text
	}
	u, err := url.Parse(text)
	if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" ||
		(!hasScheme && u.Port() == "") || u.User != nil || strings.Trim(u.RequestURI(), "/") != "" {
		// The text stays out of the message: it may hold a password.
		return "", false, errors.New("onceward: the URL must be host:port, http://host:port or https://host:port")
	}
	if u.Scheme == "https" {
		return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "443")), true, nil
	}
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "80")), false, nil
}

// addMetadata sends the token and the W3C trace context, and nothing else: what
// the caller's context holds is meant for other services.
func addMetadata(token string) grpc.UnaryClientInterceptor {
	return func(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
		fields := propagation.MapCarrier{}
		propagation.TraceContext{}.Inject(ctx, fields)
		if token != "" {
			fields["authorization"] = "Bearer " + token
		}
		return invoke(metadata.NewOutgoingContext(ctx, metadata.New(fields)), method, request, reply, conn, opts...)
	}
}
