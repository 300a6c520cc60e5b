package sdp_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptrace"

	"github.com/sdpnet/sdpnet/sdp"
)

// These examples print "shm", which only Linux has.

// Listen and Dial are used as package net's are. Here both ends are on one host, so the bytes
// go through shared memory.
func ExampleListen() {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	go func() {
		defer ln.Close()
		c, err := ln.Accept()
		if err != nil {
			log.Fatal(err)
		}
		fmt.Fprint(c, "hello")
		c.Close()
	}()

	c, err := sdp.Dial("tcp", ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer c.Close()
	greeting, err := io.ReadAll(c)
	fmt.Println(string(greeting), "over", sdp.TransportOf(c), err)
	// Output: hello over shm <nil>
}

// An HTTP client hides its connections, but a trace shows the one that a request got.
func ExampleTransportOf() {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.NotFoundHandler()}
	go func() { _ = server.Serve(ln) }()

	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { fmt.Println(sdp.TransportOf(info.Conn)) },
	})
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+ln.Addr().String(), nil)
	if err != nil {
		log.Fatal(err)
	}
	client := &http.Client{Transport: &http.Transport{DialContext: sdp.DialContext}}
	resp, err := client.Do(req)
	if err != nil {
		log.Fatal(err)
	}
	resp.Body.Close()
	server.Close()
	// Output: shm
}

// The counters say why dials got TCP. This server uses package net, so it has nothing faster.
func ExampleReadStats_fallbacks() {
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	before := sdp.ReadStats()
	c, err := sdp.Dial("tcp", ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer ln.Close()
	defer c.Close()
	for reason, n := range sdp.ReadStats().Fallbacks {
		if n > before.Fallbacks[reason] {
			fmt.Println(sdp.TransportOf(c), reason, n-before.Fallbacks[reason])
		}
	}
	// Output: tcp no-listener 1
}

// A plain TCP socket gains the other transports. One from systemd would be
// os.NewFile(3, "socket"). The program in examples/restart passes one to its successor.
func ExampleFileListener() {
	plain, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		log.Fatal(err)
	}
	socket, err := plain.File()
	if err != nil {
		log.Fatal(err)
	}
	plain.Close()

	ln, err := sdp.FileListener(socket)
	if err != nil {
		log.Fatal(err)
	}
	socket.Close()
	server := &http.Server{Handler: http.NotFoundHandler()}
	go func() { _ = server.Serve(ln) }()

	c, err := sdp.Dial("tcp", ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(sdp.TransportOf(c))
	c.Close()
	server.Close()
	// Output: shm
}
