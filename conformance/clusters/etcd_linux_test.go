package clusters

import (
	"context"
	"fmt"
	"net"
	"regexp"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
)

var etcdServer = server{program: "etcd", arguments: etcdArguments, checkPeers: checkActivePeers}

func etcdArguments(_ *testing.T, c *cluster, m *member) []string {
	var peers []string
	for _, each := range c.members {
		peers = append(peers, fmt.Sprintf("%s=http://%v", each.name, each.peer))
	}
	url := func(address fmt.Stringer) string { return "http://" + address.String() }
	return []string{
		"--name", m.name, "--data-dir", m.dataFolder(), "--initial-cluster", strings.Join(peers, ","),
		"--listen-peer-urls", url(m.peer), "--initial-advertise-peer-urls", url(m.peer),
		"--listen-client-urls", url(m.client), "--advertise-client-urls", url(m.client),
		"--listen-metrics-urls", url(m.monitor),
		// These are five times the defaults, which an emulated guest can't keep to.
		"--heartbeat-interval", "500", "--election-timeout", "5000",
	}
}

var (
	activePeer = regexp.MustCompile(`(?m)^etcd_network_active_peers\{.*\} 1$`)
	hasLeader  = regexp.MustCompile(`(?m)^etcd_server_has_leader 1$`)
)

func checkActivePeers(t *testing.T, c *cluster, m *member) error {
	page, err := m.page(t, "/metrics")
	if err != nil {
		return err
	}
	if active := activePeer.FindAllString(page, -1); len(active) != len(c.others(m)) {
		return fmt.Errorf("%s has only these active peers: %q", m.name, active)
	}
	if !hasLeader.MatchString(page) {
		return fmt.Errorf("%s has no leader", m.name)
	}
	return nil
}

type etcdStore struct{ *clientv3.Client }

func openEtcd(m Member) (store, error) {
	c, err := clientv3.New(clientv3.Config{Endpoints: []string{m.Client}, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{
		grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
			return dialer.DialContext(ctx, "tcp", address)
		}),
	}})
	return etcdStore{c}, err
}

func (s etcdStore) put(ctx context.Context, key string, value []byte) error {
	_, err := s.Put(ctx, key, string(value))
	return err
}

// contents makes a serializable read, which the member answers from its own copy.
func (s etcdStore) contents(ctx context.Context) (map[string][]byte, error) {
	response, err := s.Get(ctx, "", clientv3.WithPrefix(), clientv3.WithSerializable())
	if err != nil {
		return nil, err
	}
	all := map[string][]byte{}
	for _, pair := range response.Kvs {
		all[string(pair.Key)] = pair.Value
	}
	return all, nil
}
