// Usage: delay LISTEN TARGET
// A TCP proxy that holds each direction back by a millisecond, without limiting its rate.
package main

import (
	"log"
	"net"
	"os"
	"slices"
	"time"
)

type chunk struct {
	bytes []byte
	due   time.Time
}

func carry(from, to net.Conn) {
	held := make(chan chunk, 1024)
	go func() {
		defer to.Close()
		for next := range held {
			time.Sleep(time.Until(next.due))
			// A failed write shows as the end of the other direction.
			_, _ = to.Write(next.bytes)
		}
	}()
	defer close(held)
	buffer := make([]byte, 256<<10)
	for {
		length, err := from.Read(buffer)
		if err != nil {
			return
		}
		held <- chunk{slices.Clone(buffer[:length]), time.Now().Add(time.Millisecond)}
	}
}

func main() {
	listener, err := net.Listen("tcp", os.Args[1])
	for err == nil {
		var near, far net.Conn
		if near, err = listener.Accept(); err != nil {
			break
		}
		if far, err = net.Dial("tcp", os.Args[2]); err == nil {
			go carry(near, far)
			go carry(far, near)
		}
	}
	log.Fatal(err)
}
