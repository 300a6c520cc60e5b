package twohosts

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

type transportKey struct{}

// serveHTTP checks each request's body, and answers "/N" with N bytes. Headers
// say what the server saw.
func serveHTTP(ln net.Listener) {
	mux := http.NewServeMux()
	mux.HandleFunc("/{size}", func(w http.ResponseWriter, r *http.Request) {
		var received int64
		size, err := strconv.ParseInt(r.PathValue("size"), 10, 64)
		if err == nil {
			received, err = io.Copy(new(pattern), r.Body)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		w.Header().Set("Transport", r.Context().Value(transportKey{}).(sdp.Transport).String())
		w.Header().Set("Received", fmt.Sprint(received))
		w.Header().Set("Content-Length", fmt.Sprint(size))
		_, _ = io.CopyN(w, new(pattern), size) // the client counts them
	})
	server := http.Server{Handler: mux, ConnContext: func(ctx context.Context, c net.Conn) context.Context {
		return context.WithValue(ctx, transportKey{}, sdp.TransportOf(c))
	}}
	_ = server.Serve(ln) // until the listener is closed
}

type PostOrder struct {
	Address  string
	Up, Down int64
}

type Posted struct {
	Span
	ClientTransport, ServerTransport string
	Up, Down                         int64 // the bytes that arrived intact
}

// Post makes one request on a new connection, and closes that.
func (*Agent) Post(order PostOrder, reply *Posted) error {
	client := http.Client{Transport: &http.Transport{DialContext: sdp.DialContext}}
	defer client.CloseIdleConnections()
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { reply.ClientTransport = sdp.TransportOf(info.Conn).String() },
	})
	url := fmt.Sprintf("http://%s/%d", order.Address, order.Down)
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, io.LimitReader(new(pattern), order.Up))
	if err != nil {
		return err
	}
	start := time.Now()
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		why, _ := io.ReadAll(response.Body)
		return fmt.Errorf("%s: %s", response.Status, why)
	}
	if reply.Down, err = io.Copy(new(pattern), response.Body); err != nil {
		return err
	}
	reply.Span, reply.ServerTransport = since(start), response.Header.Get("Transport")
	reply.Up, err = strconv.ParseInt(response.Header.Get("Received"), 10, 64)
	return err
}
