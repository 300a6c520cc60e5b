package programs

import (
	"context"
	"errors"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/sdpnet/sdpnet/internal/testkit"
)

// echoService answers each message with its payload.
type echoService struct {
	testpb.UnimplementedTestServiceServer
	streamEnded chan error
}

func (echoService) UnaryCall(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: req.GetPayload()}, nil
}

func (s echoService) FullDuplexCall(stream testpb.TestService_FullDuplexCallServer) (err error) {
	defer func() { s.streamEnded <- err }()
	for {
		req, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if err := stream.Send(&testpb.StreamingOutputCallResponse{Payload: req.GetPayload()}); err != nil {
			return err
		}
	}
}

type grpcPair struct {
	server      *grpc.Server
	client      testpb.TestServiceClient
	streamEnded <-chan error // with the result of the server's handler
}

func (n *network) serveGRPC() grpcPair {
	ln, srv := n.listen(), grpc.NewServer()
	service := echoService{streamEnded: make(chan error, 1)}
	testpb.RegisterTestServiceServer(srv, service)
	n.background(func() { assert.NoError(n.t, srv.Serve(ln)) })
	n.t.Cleanup(srv.Stop)

	cc, err := grpc.NewClient("passthrough:///"+ln.Addr().String(),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return n.dial(ctx, "tcp", address)
		}))
	require.NoError(n.t, err)
	n.t.Cleanup(func() { assert.NoError(n.t, cc.Close()) })
	return grpcPair{srv, testpb.NewTestServiceClient(cc), service.streamEnded}
}

func (n *network) assertUnaryEcho(client testpb.TestServiceClient, p []byte) {
	var server peer.Peer
	resp, err := client.UnaryCall(n.ctx, &testpb.SimpleRequest{Payload: &testpb.Payload{Body: p}}, grpc.Peer(&server))
	if assert.NoError(n.t, err) {
		assert.Equal(n.t, digest(p), digest(resp.GetPayload().GetBody()))
		assert.IsType(n.t, &net.TCPAddr{}, server.Addr)
	}
}

func sendOn(stream testpb.TestService_FullDuplexCallClient, p []byte) error {
	return stream.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: p}})
}

func requireReceived(t *testing.T, stream testpb.TestService_FullDuplexCallClient, p []byte) {
	t.Helper()
	resp, err := stream.Recv()
	require.NoError(t, err)
	require.Equal(t, digest(p), digest(resp.GetPayload().GetBody()))
}

func TestGRPCUnary(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		g := n.serveGRPC()
		n.assertUnaryEcho(g.client, testkit.Pattern(0, bulk()))
		concurrently(8, func(i int) {
			for size := range 10 {
				n.assertUnaryEcho(g.client, testkit.Pattern(i, size*size*100))
			}
		})
		assert.EqualValues(t, 1, n.dialled.Load(), "connections")
	})
}

func TestGRPCStreaming(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		const messages = 100
		message := func(i int) []byte { return testkit.Pattern(i, i*bulk()/2500) }
		stream, err := n.serveGRPC().client.FullDuplexCall(n.ctx)
		require.NoError(t, err)
		n.background(func() {
			for i := range messages {
				if !assert.NoError(t, sendOn(stream, message(i))) {
					break
				}
			}
			assert.NoError(t, stream.CloseSend())
		})
		for i := range messages {
			requireReceived(t, stream, message(i))
		}
		_, err = stream.Recv()
		assert.Equal(t, io.EOF, err)
	})
}

func TestGRPCCancellation(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		g := n.serveGRPC()
		ctx, cancel := context.WithCancel(n.ctx)
		defer cancel()
		stream, err := g.client.FullDuplexCall(ctx)
		require.NoError(t, err)
		require.NoError(t, sendOn(stream, []byte("first")))
		requireReceived(t, stream, []byte("first"))

		cancel()
		assert.Equal(t, codes.Canceled, status.Code(wait(n, g.streamEnded, "the handler to end")))
		n.assertUnaryEcho(g.client, []byte("next"))
		assert.EqualValues(t, 1, n.dialled.Load(), "connections")
	})
}

func TestGRPCGracefulStop(t *testing.T) {
	onEveryTransport(t, func(t *testing.T, n *network) {
		g := n.serveGRPC()
		stream, err := g.client.FullDuplexCall(n.ctx)
		require.NoError(t, err)
		require.NoError(t, sendOn(stream, []byte("before")))
		requireReceived(t, stream, []byte("before"))

		stopped := make(chan struct{})
		go func() {
			g.server.GracefulStop()
			close(stopped)
		}()
		// New calls fail once the client has heard of the stop.
		for err == nil {
			_, err = g.client.UnaryCall(n.ctx, &testpb.SimpleRequest{})
		}
		assert.Equal(t, codes.Unavailable, status.Code(err), err)

		p := testkit.Pattern(0, bulk())
		require.NoError(t, sendOn(stream, p))
		requireReceived(t, stream, p)
		require.NoError(t, stream.CloseSend())
		_, err = stream.Recv()
		assert.Equal(t, io.EOF, err)
		wait(n, stopped, "GracefulStop")
	})
}
