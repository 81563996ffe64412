package main

import (
	"bytes"
	"io"
	"log"
	"net/http"
	"os"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

var connections = &http.Transport{MaxIdleConnsPerHost: 1024}

func post(path string, request, reply proto.Message) {
	text := bytes.NewReader(must(protojson.Marshal(request)))
	sent := must(http.NewRequest(http.MethodPost, "http://"+*address+path, text))
	sent.Header.Set("Content-Type", "application/json")
	sent.Header.Set("Authorization", "Bearer "+os.Getenv("ONCEWARD_TOKEN"))
	response := must(connections.RoundTrip(sent))
	answer := must(io.ReadAll(response.Body))
	check(response.Body.Close())
	if response.StatusCode != http.StatusOK {
		log.Fatalf("%s answered %s: %s", path, response.Status, answer)
	}
	check(protojson.Unmarshal(answer, reply))
}
