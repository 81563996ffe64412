package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"strings"

	"github.com/google/uuid"
)

const invocation = "POST /bench/cycle HTTP/1.1\r\nhost: %s\r\nidempotency-key: %s\r\n" +
	"content-type: application/octet-stream\r\ncontent-length: %d\r\n\r\n%[2]s"

// restateLane keeps one connection, and skips http.Client to leave the cores to Restate.
func restateLane() lane {
	connection := must(net.Dial("tcp", *address))
	replies := bufio.NewReader(connection)
	return inStep(func(callers int) {
		if callers != 1 {
			log.Fatal("Restate's callers can't share lanes")
		}
		key := uuid.NewString()
		must(fmt.Fprintf(connection, invocation, *address, key, len(key)))
		reply := must(http.ReadResponse(replies, nil))
		answer := string(must(io.ReadAll(reply.Body)))
		if reply.StatusCode != http.StatusOK || answer != strings.Repeat(key, 8)[:bodyBytes] {
			log.Fatalf("Restate answered %s: %q", reply.Status, answer)
		}
	})
}
