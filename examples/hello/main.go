// Command hello is a net/http server and client over package sdp, in one file to copy.
// The example in ../http does more: it tries each transport, and checks large bodies.
//
//	hello :8080                the server
//	hello http://HOST:8080/    the client, which prints "hello over shm" on the server's host
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

func main() {
	if len(os.Args) != 2 || strings.HasPrefix(os.Args[1], "-") {
		fmt.Fprintln(os.Stderr, "usage: hello ADDRESS | hello URL")
		os.Exit(2)
	}
	run := serve
	if strings.Contains(os.Args[1], "://") {
		run = get
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

type connKey struct{}

func serve(address string) error {
	ln, err := sdp.Listen("tcp", address) // The server's one change: this was net.Listen.
	if err != nil {
		return err
	}
	fmt.Println("listening on", ln.Addr())
	server := &http.Server{
		// This is needed only to tell which transport a request came by.
		ConnContext: func(ctx context.Context, c net.Conn) context.Context { return context.WithValue(ctx, connKey{}, c) },
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			fmt.Fprintln(w, "hello over", sdp.TransportOf(r.Context().Value(connKey{}).(net.Conn)))
		}),
		ReadHeaderTimeout: time.Minute,
	}
	return server.Serve(ln)
}

func get(url string) error {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.DialContext = sdp.DialContext // The client's one change.
	client := &http.Client{Transport: transport, Timeout: time.Minute}
	defer client.CloseIdleConnections()

	resp, err := client.Get(url)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.Copy(os.Stdout, resp.Body)
	return err
}
