<?php
// Builds the container, as a kernel does. Compiling it loads every class in src/, so code that
// does not parse keeps a worker from getting ready.

use Symfony\Component\Config\FileLocator;
use Symfony\Component\DependencyInjection\ContainerBuilder;
use Symfony\Component\DependencyInjection\Loader\PhpFileLoader;
use Symfony\Component\HttpKernel\DependencyInjection\ResettableServicePass;

// These four are Debian's packages. With Composer, require vendor/autoload.php instead.
require_once 'Doctrine/DBAL/autoload.php';
require_once 'Symfony/Component/Config/autoload.php';
require_once 'Symfony/Component/DependencyInjection/autoload.php';
require_once 'Symfony/Component/HttpKernel/autoload.php';

spl_autoload_register(function (string $class): void {
    $file = __DIR__ . '/src/' . strtr(substr($class, strlen('App\\')), '\\', '/') . '.php';
    if (str_starts_with($class, 'App\\') && is_file($file)) {
        require $file;
    }
});

$container = new ContainerBuilder();
(new PhpFileLoader($container, new FileLocator(__DIR__)))->load('services.php');
$container->addCompilerPass(new ResettableServicePass());
$container->compile();

return $container;
