package main

import (
	"bytes"
	"io"
	"net/http"
	"time"

	"onceward.invalid/onceward"
)

type answer struct {
	Do        string
	Status    int
	Headers   [][2]string
	Chunks    [][]byte
	ThenThrow bool `json:"then_throw"`
}

func (a app) addRoutes(mux *http.ServeMux) {
	// Under a prefix, which must still count in the fingerprint.
	routes := http.NewServeMux()
	mux.Handle("/http/", answerPanics(http.StripPrefix("/http", routes)))
	add := func(path string, handler http.HandlerFunc, opts onceward.HTTPOptions) {
		if !opts.SharedTenant {
			opts.Tenant = func(r *http.Request) string { return r.Header.Get("X-Tenant") }
		}
		routes.Handle(path, a.once.Middleware(opts)(handler))
	}
	add("/plain", handle, onceward.HTTPOptions{})
	add("/plain/", handle, onceward.HTTPOptions{})
	add("/required", handle, onceward.HTTPOptions{RequireKey: true})
	add("/bench", handleBench, onceward.HTTPOptions{})
	add("/wait", handle, onceward.HTTPOptions{Policy: onceward.Policy{Wait: 20 * time.Second}})
	add("/short", handle, onceward.HTTPOptions{Policy: onceward.Policy{Lease: 1500 * time.Millisecond}})
	add("/rerun", handle, onceward.HTTPOptions{Policy: onceward.Policy{Rerun: true}})
	add("/recover", handle, onceward.HTTPOptions{Recover: recoverResponse})
	add("/webhook", handle, onceward.HTTPOptions{Operation: "webhook", KeyHeader: "Webhook-Id", KeyOnly: true, SharedTenant: true})
}

// answerPanics stands for a framework's recovery: net/http alone drops the connection.
func answerPanics(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		defer func() {
			if recover() != nil {
				http.Error(w, "the handler panicked", http.StatusInternalServerError)
			}
		}()
		next.ServeHTTP(w, r)
	})
}

func handleBench(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain")
	_, _ = io.WriteString(w, benchBody)
}

func handle(w http.ResponseWriter, r *http.Request) {
	header := http.Header{"X-Case": r.Header["X-Case"], "X-Accept-Encoding": r.Header["Accept-Encoding"]}
	ask[answer]("/handle", header, bytes.NewReader(must(io.ReadAll(r.Body)))).write(w)
}

func recoverResponse(w http.ResponseWriter, r *http.Request) bool {
	next := ask[answer]("/recover", http.Header{"X-Case": r.Header["X-Case"]}, nil)
	if next.Do == "nothing" {
		return false
	}
	next.write(w)
	return true
}

func (a answer) write(w http.ResponseWriter) {
	if a.Do != "respond" {
		panic(a.Do)
	}
	for _, line := range a.Headers {
		var latin1 []byte
		for _, r := range line[1] {
			latin1 = append(latin1, byte(r))
		}
		w.Header().Add(line[0], string(latin1))
	}
	w.WriteHeader(a.Status)
	for _, chunk := range a.Chunks {
		_, _ = w.Write(chunk)
		if len(a.Chunks) > 1 {
			_ = http.NewResponseController(w).Flush()
		}
	}
	if a.ThenThrow {
		panic("then_throw")
	}
}
