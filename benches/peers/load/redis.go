package main

import (
	"bufio"
	"fmt"
	"log"
	"net"

	"github.com/google/uuid"
)

// redisLane pipelines its callers' commands on one connection. A key's response is sent only once
// its claim is acknowledged, because the work happens between the two.
func redisLane() lane {
	connection := must(net.Dial("tcp", *address))
	replies := bufio.NewReader(connection)
	var commands []byte
	set := func(keys []string, rest string) {
		commands = commands[:0]
		for _, key := range keys {
			commands = append(commands, "*6\r\n$3\r\nSET\r\n$36\r\n"...)
			commands = append(append(commands, key...), rest...)
		}
		must(connection.Write(commands))
		for range keys {
			if reply := must(replies.ReadSlice('\n')); string(reply) != "+OK\r\n" {
				log.Fatalf("SET answered %q", reply)
			}
		}
	}
	claim, complete := bulk("running", "NX", "EX", "30"), bulk(string(body), "XX", "EX", "3600")
	return inStep(func(callers int) {
		keys := make([]string, callers)
		for i := range keys {
			keys[i] = uuid.NewString()
		}
		set(keys, claim)
		set(keys, complete)
	})
}

// bulk ends the key's line and encodes the arguments that follow it.
func bulk(arguments ...string) string {
	encoded := "\r\n"
	for _, argument := range arguments {
		encoded += fmt.Sprintf("$%d\r\n%s\r\n", len(argument), argument)
	}
	return encoded
}
