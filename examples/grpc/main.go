// Command grpc serves gRPC's health service over package sdp, calls it, and prints the
// transport that the call took. It is a module of its own, so that the library needs no gRPC.
//
//	go -C examples/grpc run .                        shm, on Linux
//	SDP_TRANSPORTS=tcp go -C examples/grpc run .
//	SDP_TRANSPORTS=rdma,tcp go -C examples/grpc run . -listen 192.0.2.1:0
//
// For RDMA, give this host's own address on an RDMA interface.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/sdpnet/sdpnet/sdp"
)

func main() {
	address := flag.String("listen", "127.0.0.1:0", "the `address` to serve on and call")
	flag.Parse()
	if err := run(os.Stdout, *address); err != nil {
		fmt.Fprintln(os.Stderr, "grpc:", err)
		os.Exit(1)
	}
}

func run(out io.Writer, address string) error {
	// The server's one change: this was net.Listen.
	ln, err := sdp.Listen("tcp", address)
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	healthpb.RegisterHealthServer(server, health.NewServer())
	go server.Serve(ln) //nolint:errcheck // if it fails, so does the call below
	defer server.Stop()

	// The client's one change: a dialler.
	var transport atomic.Value
	dial := func(ctx context.Context, address string) (net.Conn, error) {
		c, err := sdp.DialContext(ctx, "tcp", address)
		if err == nil {
			transport.Store(sdp.TransportOf(c))
		}
		return c, err
	}
	client, err := grpc.NewClient(ln.Addr().String(),
		grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer client.Close()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	reply, err := healthpb.NewHealthClient(client).Check(ctx, &healthpb.HealthCheckRequest{})
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(out, "%v over %v\n", reply.GetStatus(), transport.Load())
	return err
}
