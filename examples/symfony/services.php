<?php

namespace Symfony\Component\DependencyInjection\Loader\Configurator;

use Doctrine\DBAL\Connection;
use Doctrine\DBAL\DriverManager;
use Symfony\Component\HttpKernel\DependencyInjection\ServicesResetter;

return function (ContainerConfigurator $container): void {
    $services = $container->services()->defaults()->autowire();

    $services->load('App\\', 'src/');
    $services->load('App\\Job\\', 'src/Job/')->public(); // so that the worker can get them by id
    $services->get(\App\Checkout::class)->public();
    $services->get(\App\Carrier::class)->tag('kernel.reset', ['method' => 'reset']);
    $services->set(\Queued\Queue::class)->args([service(Connection::class)]);

    // In a full application, DoctrineBundle and FrameworkBundle define these two.
    $url = getenv('DATABASE_URL');
    $parameters = $url ? ['url' => $url] : ['driver' => 'pdo_sqlite', 'path' => __DIR__ . '/shop.db'];
    $services->set(Connection::class)->factory([DriverManager::class, 'getConnection'])->args([$parameters]);
    $services->set('services_resetter', ServicesResetter::class)->args([null, []])->autowire(false)->public();
};
