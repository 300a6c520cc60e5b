package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptrace"
	"time"

	"github.com/sdpnet/sdpnet/sdp"
)

func runClient(out io.Writer, url string) error {
	client := &http.Client{Transport: &http.Transport{DialContext: sdp.DialContext}} // the only change
	defer client.CloseIdleConnections()

	r, err := fetch(client, url)
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "%v  %d  %d bytes  sha256 %s  %v\n", r.transport, r.status, r.size, r.sum, r.elapsed)
	if r.status >= http.StatusBadRequest {
		return fmt.Errorf("the server answered %d %s", r.status, http.StatusText(r.status))
	}
	return nil
}

type result struct {
	transport sdp.Transport
	status    int
	size      int64
	sum       string
	elapsed   time.Duration
}

// fetch gets a URL, and checks the body against the server's SHA-256 if it gave one.
func fetch(client *http.Client, url string) (result, error) {
	var r result
	ctx := httptrace.WithClientTrace(context.Background(), &httptrace.ClientTrace{
		GotConn: func(info httptrace.GotConnInfo) { r.transport = sdp.TransportOf(info.Conn) },
	})
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return r, err
	}

	start := time.Now()
	resp, err := client.Do(req)
	if err != nil {
		return r, err
	}
	defer resp.Body.Close()
	sum := sha256.New()
	if r.size, err = io.Copy(sum, resp.Body); err != nil {
		return r, fmt.Errorf("after %d bytes over %v: %w", r.size, r.transport, err)
	}
	r.elapsed = time.Since(start).Round(time.Microsecond)
	r.status, r.sum = resp.StatusCode, fmt.Sprintf("%x", sum.Sum(nil))

	if want := resp.Header.Get(sumHeader); want != "" && want != r.sum {
		return r, fmt.Errorf("the body's SHA-256 is %s, but the server sent %s", r.sum, want)
	}
	return r, nil
}
