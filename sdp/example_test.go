package sdp_test

import (
	"context"
	"expvar"
	"fmt"
	"io"
	"log"
	"net/http"

	"github.com/sdpnet/sdpnet/sdp"
)

// Two lines differ from a program that uses package net.
func Example() {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, "hello")
	})}
	go func() { _ = server.Serve(ln) }()

	client := &http.Client{Transport: &http.Transport{DialContext: sdp.DialContext}}
	resp, err := client.Get("http://" + ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	defer resp.Body.Close()
	body, _ := io.ReadAll(resp.Body)
	fmt.Println(resp.StatusCode, string(body))
	// Output: 200 hello
}

// A dialler can be kept to some transports.
func ExampleDialer() {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	d := sdp.Dialer{Transports: []sdp.Transport{sdp.RDMA, sdp.TCP}}
	c, err := d.DialContext(context.Background(), "tcp", ln.Addr().String())
	if err != nil {
		log.Fatal(err)
	}
	defer ln.Close()
	defer c.Close()
	fmt.Println(sdp.TransportOf(c)) // RDMA can't reach a loopback address
	// Output: tcp
}

// A listener keeps the reason for each transport that it lacks.
func ExampleListener_TransportErr() {
	ln, err := sdp.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	defer ln.Close()
	fmt.Println(ln.(*sdp.Listener).TransportErr(sdp.RDMA))
	// Output: cannot assign requested address: RDMA can't use a loopback address; use the address of the RDMA interface
}

// This publishes the counters at /debug/vars.
func ExampleReadStats() {
	if expvar.Get("sdp") == nil {
		expvar.Publish("sdp", expvar.Func(func() any { return sdp.ReadStats() }))
	}
	fmt.Println(expvar.Get("sdp").String()[:21])
	// Output: {"Transports":{"rdma"
}
