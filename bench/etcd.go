package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

// etcdLoop has a connection and a key of its own.
func (j job) etcdLoop() (l loop, release func(), err error) {
	// The library tries a failed dial again for ever, so the failure has to end the calls.
	ctx, fail := context.WithCancelCause(context.Background())
	client, err := clientv3.New(clientv3.Config{Endpoints: j.Addresses, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			c, err := j.Via.dial(j.Addresses[0])
			if err != nil {
				fail(err)
			}
			return c, err
		}),
	}})
	if err != nil {
		return loop{}, nil, err
	}
	key, value := rand.Text(), string(payload(j.Size))
	var puts int64
	put := func() error {
		puts++
		_, err := client.Put(ctx, key, value)
		return errors.Join(err, context.Cause(ctx))
	}
	get := func() error {
		got, err := client.Get(ctx, key)
		if err == nil && (len(got.Kvs) != 1 || string(got.Kvs[0].Value) != value || got.Kvs[0].Version != puts) {
			return fmt.Errorf("after %d puts, etcd has %v", puts, got.Kvs)
		}
		return errors.Join(err, context.Cause(ctx))
	}
	if l = (loop{step: get}); j.Kind == etcdPuts {
		l = loop{step: put, finish: func(int) error { return get() }}
	}
	return l, func() { client.Close() }, put()
}
