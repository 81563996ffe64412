package onceward_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"onceward.invalid/onceward"
)

var shared = onceward.HTTPOptions{SharedTenant: true}

// post sends a form under the key "k" to handler, over a real connection.
func post(t *testing.T, handler http.Handler, form string) (*http.Response, string) {
	t.Helper()
	server := httptest.NewServer(handler)
	defer server.Close()
	request := must(http.NewRequest(http.MethodPost, server.URL, strings.NewReader(form)))
	request.Header.Set("Idempotency-Key", "k")
	request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	response := must(server.Client().Do(request))
	defer response.Body.Close()
	return response, string(must(io.ReadAll(response.Body)))
}

func guarded(t *testing.T, opts onceward.HTTPOptions, handler http.HandlerFunc) http.Handler {
	return connect(t, onceward.Config{}).Middleware(opts)(handler)
}

func TestMiddlewareNeedsOneChoiceOfTenant(t *testing.T) {
	client := connect(t, onceward.Config{})
	for _, opts := range []onceward.HTTPOptions{{}, {SharedTenant: true, Tenant: func(*http.Request) string { return "t" }}} {
		equal(t, strings.Contains(fmt.Sprint(panicOf(func() { client.Middleware(opts) })), "SharedTenant"), true)
	}
}

func TestHeadersOfOuterMiddlewareAreNotReplayed(t *testing.T) {
	inner := guarded(t, shared, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Add("Vary", "Accept")
		w.Header().Set("Trailer", "Checksum")
		w.WriteHeader(http.StatusEarlyHints)
		fmt.Fprintf(w, "<html>attempt %d", onceward.AttemptFrom(r.Context()).Number)
		w.Header().Set("Checksum", "sum")
		w.Header().Set("Too-Late", "yes")
	})
	for i, id := range []string{"first", "second"} {
		response, body := post(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Request-Id", id)
			w.Header().Set("Vary", "Origin")
			inner.ServeHTTP(w, r)
		}), "")
		equal(t, response.StatusCode, http.StatusOK)
		equal(t, body, "<html>attempt 1")
		equal(t, response.Header.Get("Request-Id"), id)
		equal(t, fmt.Sprint(response.Header["Vary"]), "[Origin Accept]")
		equal(t, response.Header.Get("Content-Type"), "text/html; charset=utf-8")
		equal(t, response.Header.Get("Too-Late"), "")
		equal(t, response.Trailer.Get("Checksum"), []string{"sum", ""}[i])
	}
}

func TestReplayGuessesNoContentType(t *testing.T) {
	handler := guarded(t, shared, func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"] = nil
		fmt.Fprint(w, "<html>")
	})
	post(t, handler, "")
	replay, _ := post(t, handler, "")
	equal(t, replay.Header.Get("Idempotent-Replayed"), "true")
	equal(t, replay.Header.Get("Content-Type"), "")
}

func TestBodyThatWasReadEarlierIsRefused(t *testing.T) {
	inner := guarded(t, shared, func(http.ResponseWriter, *http.Request) { t.Error("the handler ran") })
	response, _ := post(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.FormValue("csrf")
		inner.ServeHTTP(w, r)
	}), "amount=10")
	equal(t, response.StatusCode, http.StatusServiceUnavailable)
}

func TestTenantMayReadTheForm(t *testing.T) {
	handler := guarded(t, onceward.HTTPOptions{Tenant: func(r *http.Request) string { return r.FormValue("user") }},
		func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, r.FormValue("amount")) })
	_, body := post(t, handler, "user=a&amount=10")
	equal(t, body, "10")
	response, _ := post(t, handler, "user=a&amount=99")
	equal(t, response.StatusCode, http.StatusUnprocessableEntity)
}

func TestResponseCutShortIsNotReplayedAsWhole(t *testing.T) {
	handler := guarded(t, shared, func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "100")
		fmt.Fprint(w, "half")
	})
	var response *httptest.ResponseRecorder
	for range 2 {
		request := httptest.NewRequest(http.MethodPost, "/", nil)
		request.Header.Set("Idempotency-Key", "k")
		response = httptest.NewRecorder()
		handler.ServeHTTP(response, request)
	}
	equal(t, strings.Contains(response.Body.String(), "problem:result-omitted"), true)
}

func TestRecoverThatAnswersAnErrorHasNotFoundNothing(t *testing.T) {
	runs := 0
	handler := guarded(t, onceward.HTTPOptions{SharedTenant: true, Recover: func(w http.ResponseWriter, _ *http.Request) bool {
		http.Error(w, "the database is down", http.StatusBadGateway)
		return false
	}}, func(w http.ResponseWriter, _ *http.Request) {
		runs++
		w.WriteHeader(http.StatusInternalServerError)
	})
	post(t, handler, "")
	response, _ := post(t, handler, "")
	equal(t, response.StatusCode, http.StatusBadGateway)
	equal(t, runs, 1)
}
